"""Builds examples/add2.cu against the installed package, as examples/add2.py says to."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
_folder = tempfile.TemporaryDirectory()


def _flags() -> list[str]:
    return subprocess.check_output([sys.executable, "-m", "fusegrad"], text=True).split()


@functools.cache
def build(device: str) -> str:
    library = f"{_folder.name}/libadd2-{device}.so"
    compiler = "nvcc -Xcompiler -fPIC" if device == "cuda" else "c++ -fPIC -x c++"
    command = [*compiler.split(), "-std=c++17", "-shared", str(EXAMPLES / "add2.cu"), *_flags(), "-o", library]
    subprocess.run(command, check=True)
    return library


def build_returning(name: str, expression: str) -> str:
    """A library with one op, `name`, whose result is a C expression of `in`."""
    library = f"{_folder.name}/lib{name}.so"
    source = f"#include <fusegrad.h>\nfg_tensor {name}(const fg_tensor in[], void *user) {{ return {expression}; }}"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", *_flags(), "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return library


def run_example(*arguments: str) -> str:
    return subprocess.check_output([sys.executable, str(EXAMPLES / "add2.py"), *arguments], text=True)
