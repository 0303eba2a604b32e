"""Builds examples/add2.cu against the installed package, as examples/add2.py says to."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
_folder = tempfile.TemporaryDirectory()


@functools.cache
def build(device: str) -> str:
    library = f"{_folder.name}/libadd2-{device}.so"
    compiler = "nvcc -Xcompiler -fPIC" if device == "cuda" else "c++ -fPIC -x c++"
    flags = subprocess.check_output([sys.executable, "-m", "fusegrad"], text=True).split()
    command = [*compiler.split(), "-std=c++17", "-shared", str(EXAMPLES / "add2.cu"), *flags, "-o", library]
    subprocess.run(command, check=True)
    return library


def run_example(*arguments: str) -> str:
    return subprocess.check_output([sys.executable, str(EXAMPLES / "add2.py"), *arguments], text=True)
