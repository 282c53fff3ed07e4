"""Keeping track of the files that a task reads: it must not replace one, and must notice if one changes."""

import os
import stat
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, Self

from ..errors import Error


class Stamp(NamedTuple):
    identity: tuple[int, int]  # the same under any name or link
    size: int
    modified: int

    @classmethod
    def of(cls, file: Path | int) -> Stamp | None:
        """Of a path or an open descriptor. None if it is gone, or is no regular file."""
        with suppress(OSError):
            if stat.S_ISREG((found := os.stat(file)).st_mode):
                return cls((found.st_dev, found.st_ino), found.st_size, found.st_mtime_ns)
        return None


class Inputs:
    """Inside `with inputs:`, it learns of every file that is passed to `note_input`."""

    def __init__(self) -> None:
        self.stamps: dict[Path | int, Stamp] = {}

    def __enter__(self) -> Self:
        self._token = _active.set((*_active.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _active.reset(self._token)

    def check_unchanged(self, remedy: str = "try again") -> None:
        for file, stamp in self.stamps.items():
            if Stamp.of(file) != stamp:
                name = file if isinstance(file, Path) else "standard input"
                raise Error(f"{name} changed while it was in use; {remedy}")


_active: ContextVar[tuple[Inputs, ...]] = ContextVar("inputs", default=())


def note_input(file: Path | int) -> None:
    if stamp := Stamp.of(file):
        for inputs in _active.get():
            inputs.stamps.setdefault(file, stamp)


def is_input(path: Path) -> bool:
    read = {stamp.identity for inputs in _active.get() for stamp in inputs.stamps.values()}
    return (stamp := Stamp.of(path)) is not None and stamp.identity in read


def check_not_input(path: Path) -> None:
    if is_input(path):
        raise Error("the command reads this file, and so never replaces it; write somewhere else")
