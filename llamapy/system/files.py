"""Writing files so that a name never shows half of one, and no other writer gets in the way.

Linux maps a file with huge pages if it was written, or first read, in pieces of that size. Decoding
reads every weight for each token, and is then a few percent faster.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from ..errors import Error
from .inputs import check_not_input

HUGE_PAGE = 2 << 20

type Chunk = bytes | memoryview


class Part(NamedTuple):
    """Some of a file's bytes, made only when their turn comes, and on any thread."""

    size: int
    make: Callable[[], np.ndarray]

    @classmethod
    def of(cls, data: bytes) -> Part:
        return cls(len(data), lambda: np.frombuffer(data, np.uint8))


# The second stands for the XXH3-128 of the parts between the two.
CHECKSUM_START, CHECKSUM = Part.of(b""), Part.of(bytes(16))


def checksum_fits(data: np.ndarray) -> bool:
    """For bytes that end with their `CHECKSUM`."""
    body, checksum = np.split(data, [-CHECKSUM.size])
    return xxh3_128_digest(body.data) == checksum.tobytes()


def write_atomically(files: Mapping[Path, Iterable[Chunk]], private: bool = False) -> None:
    """No file gets its name until all are whole. A failure leaves nothing, not even a new folder.

    A symbolic link stays, and the file that it leads to is replaced. That keeps its permissions.
    """
    files = {path.resolve(): chunks for path, chunks in files.items()}
    temporaries = {path: path.with_name(f".{path.name[:40]}.{os.urandom(4).hex()}.tmp") for path in files}
    with ExitStack() as undo:
        for path, chunks in files.items():
            check_not_input(path)
            for folder in [folder for folder in reversed(path.parents) if not folder.exists()]:
                folder.mkdir(exist_ok=True)
                undo.callback(_remove_if_empty, folder)
            undo.callback(temporaries[path].unlink, missing_ok=True)
            mode = 0o600 if private or path.exists() else 0o666
            with open(temporaries[path], "xb", opener=partial(os.open, mode=mode)) as file:
                _copy_permissions(path, file)
                _write(file, chunks)
        for path, temporary in temporaries.items():
            temporary.replace(path)


def _copy_permissions(old: Path, new: BinaryIO) -> None:
    if sys.platform == "win32" or not old.exists():
        return
    found, mode = old.stat(), 0o777
    try:
        os.fchown(new.fileno(), found.st_uid if os.geteuid() == 0 else -1, found.st_gid)
    except OSError:
        mode = 0o707  # what the old group might do must not pass to ours
    with suppress(OSError):  # not every file system has permissions
        os.fchmod(new.fileno(), found.st_mode & mode)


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


def nearest_folder(path: Path) -> Path:
    """The closest that exists above a file that is yet to be written."""
    path = path.resolve()
    return next(folder for folder in (*path.parents, path) if os.path.exists(folder))


@contextmanager
def sole_writer(path: Path, rival: str) -> Iterator[None]:
    """Refuses if another process or thread is in here for that file. A killed one no longer counts."""
    from filelock import FileLock, Timeout  # slow to import

    path = path.resolve()
    lock = FileLock(path.with_name(f".{path.name}.lock"), blocking=False, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise Error(f"{rival} is writing this file; end it, or name another file") from None
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):
                os.unlink(lock.lock_file)
        lock.release()
