"""Saying what is wrong with a file, in one line."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import Error
from ..system.inputs import note_input
from ..system.nesting import parse_json

MAX_SETTINGS_LENGTH = 64 << 20  # characters in a JSON or template file; real ones reach about 2 million

_FOREIGN = {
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
        dangling = isinstance(error, FileNotFoundError) and path.is_symlink()
        cause = "this links to a file that is gone; download it again" if dangling else error.strerror
        raise FileError(f"{path}: {cause or error}") from None


@contextmanager
def check_settings(settings: dict[str, Any], known: Collection[str] | None = None) -> Iterator[None]:
    """Refuse the settings that are not `known`, and name what goes wrong in computing with the others."""
    if known is not None and (unknown := [key for key in settings if key not in known]):
        raise Error(f"the setting {unknown[0]!r} is not supported")
    try:
        yield
    except KeyError as error:
        raise Error(f"the setting {error.args[0]} is missing") from None
    except (TypeError, ValueError, ArithmeticError, AttributeError, IndexError) as error:
        raise Error(f"a setting has a value that makes no sense ({error})") from None


def is_pickle(head: bytes) -> bool:
    """As `torch.save` writes one: in a zip archive, or bare before 2020."""
    start = re.match(rb"(?s)PK\x03\x04.*data\.pkl|\x80[\x02-\x05][\x8a\x95}c]", head)
    return bool(start) and head[8:10] != b'{"'  # a safetensors file may start alike


def read_head(path: Path) -> bytes:
    """A file's first bytes, unless they show that it is no kind of file that we read."""
    note_input(path)
    with path.open("rb") as file:
        head = file.read(512)
    if not head:
        raise Error("the file is empty; download it again")
    if head.startswith(b"version https://git-lfs"):
        size = re.search(rb"size (\d+)", head)
        content = f"{int(size[1]):,} bytes" if size else "the content"
        raise Error(f"this is a Git LFS pointer to {content}; run `git lfs pull` to get the file")
    for pattern, description in _FOREIGN.items():
        if re.match(pattern, head) and not is_pickle(head):
            raise Error(f"this is {description}")
    return head


def check_present(shards: list[Path]) -> None:
    if missing := [shard.name for shard in shards if not os.path.lexists(shard)]:
        raise Error(f"{', '.join(missing[:10])} not found; download the whole model")


def check_not_cut(path: Path, expected: int) -> None:
    if (actual := path.stat().st_size) < expected:
        raise Error(f"the file is truncated: it has {actual:,} of {expected:,} bytes; download it again")


def check_size(path: Path, expected: int, hint: str = "") -> None:
    check_not_cut(path, expected)
    if (actual := path.stat().st_size) > expected:
        raise Error(f"the file has {actual:,} bytes, but its header describes only {expected:,}{hint}")


def read_text(path: Path) -> str | None:
    if not os.path.lexists(path):  # a dangling link is a missing download, and no absent setting
        return None
    note_input(path)
    with about(path), path.open(encoding="utf-8-sig") as file:
        try:
            text = file.read(MAX_SETTINGS_LENGTH + 1)
        except UnicodeDecodeError:
            raise Error("the file must be UTF-8 text") from None
        if len(text) > MAX_SETTINGS_LENGTH:
            raise Error(f"a file of settings may have at most {MAX_SETTINGS_LENGTH:,} characters")
        return text


def read_json(path: Path) -> dict[str, Any]:
    """No settings, if there is no such file."""
    text = read_text(path)
    with about(path):
        try:
            content = {} if text is None else parse_json(text)
        except ValueError as error:
            read_head(path)
            raise Error(f"this is not valid JSON ({error})") from None
        if not isinstance(content, dict):
            raise Error("this is not a JSON object")
        return content
