"""Writing files so that a name never shows half of one, and mapping a file into memory.

Linux maps a file with huge pages if it was written, or first read, in pieces of that size. Decoding
reads every weight for each token, and is then a few percent faster.
"""

import mmap
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

HUGE_PAGE = 2 << 20

type Chunk = bytes | memoryview


class Part(NamedTuple):
    """Some of a file's bytes, made only when their turn comes, and on any thread."""

    size: int
    make: Callable[[], np.ndarray]

    @classmethod
    def of(cls, data: bytes) -> Part:
        return cls(len(data), lambda: np.frombuffer(data, np.uint8))


def write_atomically(files: Mapping[Path, Iterable[Chunk]]) -> None:
    """No file gets its name until all are whole. A failure leaves nothing, not even a new folder."""
    temporaries = {path: path.with_name(f".{path.name[:40]}.{os.urandom(4).hex()}.tmp") for path in files}
    with ExitStack() as undo:
        for path, chunks in files.items():
            for folder in [folder for folder in reversed(path.parents) if not folder.exists()]:
                folder.mkdir(exist_ok=True)
                undo.callback(_remove_if_empty, folder)
            undo.callback(temporaries[path].unlink, missing_ok=True)
            with temporaries[path].open("xb") as file:
                _write(file, chunks)
        for path, temporary in temporaries.items():
            temporary.replace(path)


def _write(file: BinaryIO, chunks: Iterable[Chunk]) -> None:
    page, filled = memoryview(bytearray(HUGE_PAGE)), 0
    for data in chunks:
        chunk = memoryview(data)
        while chunk:
            size = min(len(chunk), HUGE_PAGE - filled)
            page[filled : filled + size], chunk = chunk[:size], chunk[size:]
            filled = (filled + size) % HUGE_PAGE
            if not filled:
                file.write(page)
    file.write(page[:filled])
    file.flush()
    os.fsync(file.fileno())


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def map_file(path: Path) -> np.ndarray:
    """A file's bytes, read-only."""
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with suppress(AttributeError, OSError):  # only advice, and not every system takes it
        mapped.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapped, np.uint8)
