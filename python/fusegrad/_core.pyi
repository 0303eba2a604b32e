from collections.abc import Callable
from typing import Any

def open_context(device: str, threads: int, allocate: Callable[[int], Any] | None, /) -> object:
    """threads may be 0, for the default. allocate(bytes) returns the memory's owner, which has data_ptr()."""

def device_of(capsule: object, /) -> tuple[int, int]:
    """DLPack's device type and index."""

def run_builtin(
    context: object, stream: int, name: str, capsules: list[object], settings: list[int], wanted: int, /
) -> list[Any]:
    """Forward if wanted is -1, else backward for the inputs whose bits it has. The context must have an allocator.

    Each result is (owner, shape, strides), or None if it was not wanted.
    """

def run_function(
    context: object, stream: int, address: int, capsules: list[object], backward: bool, wait: bool, /
) -> list[object]:
    """Runs an fg_function, and uses the capsules up. Each result is a capsule, or None for an integer's gradient."""
