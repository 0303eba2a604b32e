"""What pip has installed."""

import ctypes
import re
import subprocess
import sys
import unittest
from pathlib import Path

import fusegrad

PACKAGE = Path(fusegrad.__file__).parent


class Package(unittest.TestCase):
    def test_it_links_only_the_systems_runtimes(self) -> None:
        listing = subprocess.check_output(["readelf", "-d", *PACKAGE.glob("*.so*")], text=True)
        needed = set(re.findall(r"NEEDED.*\[lib([\w+]+)", listing))
        self.assertIn("fusegrad", needed)
        self.assertLessEqual(needed, {"fusegrad", "c", "m", "dl", "rt", "pthread", "gomp", "omp", "stdc++", "gcc_s"})

    def test_it_has_threads(self) -> None:
        library = ctypes.CDLL(str(next(PACKAGE.glob("libfusegrad.so.*"))))
        library.fg_has_feature.restype = ctypes.c_bool
        self.assertTrue(library.fg_has_feature(b"openmp", None, ctypes.c_size_t(0)))

    def test_it_needs_no_framework(self) -> None:
        program = "import sys, fusegrad._core; sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
        subprocess.run([sys.executable, "-c", program], check=True)
