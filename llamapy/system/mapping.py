"""Mapping a file into memory, and surviving a program that writes over it, as `cp` does.

Such a write shows through the mapping, so whoever has computed from it must `check` before using the result.
If the file shrinks, the system answers a read beyond its end with SIGBUS, which would end the process.
"""

import ctypes
import mmap
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import FileChanged
from .inputs import Stamp

MIN_MAPPED_BYTES = 16 << 20  # a smaller model is copied: its steps are so short that a check would show
_MAP_FIXED = 0x10

_mappings: dict[int, tuple[int, Stamp | None]] = {}  # by address: the file's descriptor, and how it was


class MappedFile:
    """`data` is the file's bytes, read-only. Renaming another file over its name does it no harm."""

    def __init__(self, path: Path) -> None:
        self._name, self._source = path.name, None
        with path.open("rb") as file:
            stamp, size = Stamp.of(file.fileno()), os.fstat(file.fileno()).st_size
            if size < MIN_MAPPED_BYTES:
                memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # aligned, as the kernels like
                file.readinto(memory)
            else:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._source = os.dup(file.fileno()), stamp
        self.data = np.frombuffer(memory, np.uint8)
        self.data.flags.writeable = False
        if self._source:
            with suppress(AttributeError, OSError):  # only advice, and not every system takes it
                memory.madvise(mmap.MADV_HUGEPAGE)
            _catch_sigbus()
            _mappings[self.data.ctypes.data] = self._source
            weakref.finalize(memory, _forget, self.data.ctypes.data)

    def check(self) -> None:
        if self._source and Stamp.of(self._source[0]) != self._source[1]:
            remedy = "start again, and replace it with `mv`"
            raise FileChanged(f"{self._name} was overwritten while it was in use; {remedy}")


def _forget(address: int) -> None:
    os.close(_mappings.pop(address)[0])


@cache
def _catch_sigbus() -> Callable[[int], None] | None:
    """Returns the handler, which the cache keeps alive. Python's own handlers would run too late."""
    if sys.platform == "win32":  # which lets no one shorten a mapped file
        return None
    libc: Any = ctypes.CDLL(None)
    libc.signal.argtypes = ctypes.c_int, ctypes.c_void_p
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long

    answered: set[tuple[int, int, Stamp]] = set()  # (thread, address, stamp): several threads fault at once

    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def handler(_: int) -> None:
        """Put zeros in a changed file's place. The read that failed is then tried again."""
        thread, mappings = threading.get_ident(), _mappings.copy().items()
        changed = {(thread, at, was) for at, (file, was) in mappings if was and Stamp.of(file) != was}
        changed -= answered
        answered.update(changed)
        for _, address, was in changed:
            libc.mmap(address, was.size, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED, -1, 0)
        if not changed:  # the fault has another cause, and ends the process as it would without us
            libc.signal(signal.SIGBUS, None)
            signal.raise_signal(signal.SIGBUS)

    libc.signal(signal.SIGBUS, handler)
    return handler
