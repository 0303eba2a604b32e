"""`python -m fusegrad` prints the flags that build an op of your own against this package's library."""

import shlex
from pathlib import Path

if __name__ == "__main__":
    package = Path(__file__).resolve().parent
    (library,) = package.glob("libfusegrad.so.*")
    print(shlex.join([f"-I{package / 'include'}", f"-L{package}", f"-l:{library.name}"]))
