"""The library's contexts. Each serves one call at a time, from whichever thread."""

from collections.abc import Callable
from typing import Any

from . import _core


class Contexts:
    """Lends out idle contexts of one kind, and opens another when all are busy. Taking one needs no lock."""

    def __init__(self, device: str, threads: int, allocate: Callable[[int], Any] | None = None) -> None:
        self._arguments = device, threads, allocate
        self._idle: list[object] = []

    def run(self, function: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
        try:
            context = self._idle.pop()
        except IndexError:
            context = None
        if context is None:
            context = _core.open_context(*self._arguments)
        try:
            return function(context, *arguments)
        finally:
            self._idle.append(context)
