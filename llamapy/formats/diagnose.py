"""Saying what is wrong with a file, in one line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import Error

_FOREIGN = {
    rb"GGUF": "a GGUF file, which llamapy does not read; give the model's Hugging Face folder or hub id",
    rb"(?s)PK\x03\x04.*data\.pkl|\x80\x02[\x8a}c]": "a PyTorch checkpoint, which llamapy does not read",
    rb"(?s)PK\x03\x04|\x1f\x8b\x08|.{257}ustar": "an archive; unpack it first",
    rb"lmgg|fmgg|tjgg": "a GGML file from before GGUF, which llamapy does not read",
    rb"ak42": "a big-endian llama2.c file, or one with its magic misspelt; export it again",
    rb"(?i)\s*<(!doctype|html)": "a web page; use the /resolve/ address, not /blob/, or log in first",
}


class FileError(Error):
    """An error that already names its file."""


@contextmanager
def about(path: Path) -> Iterator[None]:
    """Put a file's name before any error that reading it causes."""
    try:
        yield
    except FileError:
        raise
    except Error as error:
        raise FileError(f"{path}: {error}") from None
    except OSError as error:
        raise FileError(f"{path}: {error.strerror or error}") from None


def read_head(path: Path) -> bytes:
    """A file's first bytes, unless they show that it is no kind of file that we read."""
    with path.open("rb") as file:
        head = file.read(512)
    if not head:
        raise Error("the file is empty; download it again")
    if head.startswith(b"version https://git-lfs"):
        size = re.search(rb"size (\d+)", head)
        content = f"{int(size[1]):,} bytes" if size else "the content"
        raise Error(f"this is a Git LFS pointer to {content}; run `git lfs pull` to get the file")
    for pattern, description in _FOREIGN.items():
        if re.match(pattern, head):
            raise Error(f"this is {description}")
    return head


def check_size(path: Path, expected: int) -> None:
    actual = path.stat().st_size
    if actual < expected:
        raise Error(f"the file is truncated: it has {actual:,} of {expected:,} bytes; download it again")
    if actual > expected:
        raise Error(f"the file has {actual:,} bytes, but its header describes only {expected:,}")
