"""Writing a file so that its name never shows half of it, and mapping one into memory.

Linux maps a file with huge pages if it was written, or first read, in pieces of that size. Decoding
reads every weight for each token, and is then a few percent faster.
"""

import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

HUGE_PAGE = 2 << 20


def write_atomically(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            pending = bytearray()
            for chunk in chunks:
                for start in range(0, len(chunk), HUGE_PAGE):
                    pending += chunk[start : start + HUGE_PAGE]
                    if len(pending) >= HUGE_PAGE:
                        file.write(pending[:HUGE_PAGE])
                        del pending[:HUGE_PAGE]
            file.write(pending)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def map_file(path: Path) -> np.ndarray:
    """A file's bytes, read-only."""
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with suppress(AttributeError, OSError):  # only advice, and not every system takes it
        mapped.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapped, np.uint8)
