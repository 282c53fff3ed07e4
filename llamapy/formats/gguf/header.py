"""The front of a GGUF file: its keys, and where its tensors lie.

The `gguf` package's reader takes seconds over a large vocabulary, and does not notice a file cut short.
"""

import mmap
import struct
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import Error
from ...quant.formats import padded

MAGIC = b"GGUF"
# Real headers reach about 15 MB, half a million items in an array, and a thousand keys or tensors.
MAX_HEADER_BYTES, MAX_ITEMS, MAX_ENTRIES = 256 << 20, 4 << 20, 1 << 16

_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # by their type ids
_STRING, _ARRAY = 8, 9
_CUT = "the file is truncated or damaged inside its header"


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # outermost first, as in NumPy
    type: int
    offset: int  # in the file


class Header(NamedTuple):
    keys: dict[str, Any]
    tensors: list[TensorEntry]


def read(path: Path) -> Header:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        try:
            return _Parser(content).header()
        except struct.error:
            raise Error(f"{_CUT}; download it again") from None


def read_start(chunks: Iterable[bytes]) -> Header:
    """Takes hardly more chunks than the header needs."""
    content, tried = bytearray(), 0
    for chunk in chain(chunks, [b""]):
        content += chunk
        if not chunk or len(content) > 1.5 * tried:
            with suppress(struct.error):
                return _Parser(bytes(content)).header()
            if (tried := len(content)) > MAX_HEADER_BYTES:
                break
    raise Error(_CUT)


class _Parser:
    """Whatever reaches past the end raises `struct.error`."""

    def __init__(self, content: mmap.mmap | bytes) -> None:
        self._content, self._offset, self._end = content, 0, min(len(content), MAX_HEADER_BYTES)

    def header(self) -> Header:
        magic, version, tensor_count, key_count = self._numbers("4sIQQ")
        if magic != MAGIC:
            raise Error("this is not a GGUF file")
        if version not in (2, 3):
            swapped = version and version % 2**16 == 0
            found = "a big-endian GGUF file" if swapped else f"GGUF version {version}"
            raise Error(f"this is {found}; only the little-endian versions 2 and 3 are supported")
        keys = {}
        for _ in range(_at_most(key_count, MAX_ENTRIES)):
            (name,) = self._strings(1)
            keys[name] = self._value(*self._numbers("I"))
        entries = []
        for _ in range(_at_most(tensor_count, MAX_ENTRIES)):
            (name,), (rank,) = self._strings(1), self._numbers("I")
            shape = self._numbers(f"{_at_most(rank, 4)}Q")[::-1]
            entries.append(TensorEntry(name, shape, *self._numbers("IQ")))

        alignment = keys.get("general.alignment", 32)
        if type(alignment) is not int or alignment <= 0:
            raise Error(f"the header is damaged: its alignment is {alignment!r:.40}")
        start = padded(self._offset, alignment)
        return Header(keys, [entry._replace(offset=start + entry.offset) for entry in entries])

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._items(kind, 1)[0]
        kind, count = self._numbers("IQ")
        return self._items(kind, _at_most(count, MAX_ITEMS))

    def _items(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            raise Error(f"the header is damaged: it has a value of the unknown type {kind}")
        return list(self._numbers(f"{count}{_NUMBERS[kind]}"))

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        start, self._offset = self._offset, self._offset + struct.calcsize(f"<{layout}")
        return struct.unpack(f"<{layout}", self._content[start : min(self._offset, self._end)])

    def _strings(self, count: int) -> list[str]:
        content, offset, strings = self._content, self._offset, []
        read_length = struct.Struct("<Q").unpack_from
        for _ in range(count):
            start = offset + 8
            offset = start + read_length(content, offset)[0]
            if offset > self._end:
                raise struct.error
            strings.append(content[start:offset].decode(errors="replace"))
        self._offset = offset
        return strings


def _at_most(count: int, limit: int) -> int:
    if count > limit:
        raise Error(f"the header is damaged: it has a count of {count:,}, where {limit:,} is the most")
    return count
