"""Weights in memory, in the order in which the kernels read them.

A matrix is (outputs, inputs), and files store it row by row. For the kernels it is padded with zeros and
cut into tiles of 32 rows, which are cut into blocks of columns. Inside a block the *row* varies fastest,
so one vector load brings a few columns of many rows. Each vector lane then works on a row of its own, and
a product needs no sum across lanes.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .formats import BLOCK, Q5_0, Q5_1, Q8_0, Format, padded


class NamedArray(np.ndarray):
    """A weight with one axis, such as a norm's. What is computed from it is a plain array."""

    name = ""

    def __array_wrap__(self, result: np.ndarray, context: Any = None, scalar: bool = False) -> Any:
        return np.asarray(result)[()]


@dataclass(frozen=True, eq=False)
class Matrix:
    format: Format
    shape: tuple[int, ...]  # (outputs, inputs) without the padding, or (experts, outputs, inputs)
    data: np.ndarray  # the tiles, as bytes
    name: str = ""  # such as "layers.0.wq"

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Some rows as files store them: (stop - start, bytes). Each expert's follow the last one's."""
        *_, outputs, inputs = self.shape
        numbers = np.arange(start, stop)
        places = (
            numbers // outputs * padded(outputs) + numbers % outputs
        )  # each expert has padding of its own
        tiles = self.data.view(self.format.block).reshape(-1, -(-inputs // self.format.columns))
        rows = untile(self.format, tiles[places[0] // BLOCK : places[-1] // BLOCK + 1])
        return rows[places - places[0] // BLOCK * BLOCK, : self.format.row_bytes(inputs)]

    def values(self) -> np.ndarray:
        """As float32."""
        rows = np.ascontiguousarray(self.rows(0, math.prod(self.shape[:-1])))
        return self.format.decode(rows)[:, : self.shape[-1]].reshape(self.shape)


type Weight = Matrix | np.ndarray


def address(weight: Weight) -> int:
    """Where its bytes start. A tied classifier has the embedding's, so a back end keeps one copy of both."""
    return (weight.data if isinstance(weight, Matrix) else weight).ctypes.data


def tile(format: Format, rows: np.ndarray) -> np.ndarray:
    """Stored rows, (rows, bytes), as the bytes of their tiles."""
    padding = (0, -len(rows) % BLOCK), (0, -rows.shape[1] % format.row.itemsize)
    if any(after for _, after in padding):
        rows = np.pad(rows, padding)
    stored = rows.view(format.row).reshape(len(rows) // BLOCK, BLOCK, -1)  # (tile, row, block)
    tiles = np.empty((len(stored), stored.shape[2]), format.block)
    for name, _, _ in format.fields:
        tiles[name] = stored[name].transpose(0, 2, 3, 1)
    _adjust(format, tiles, _BIT_PLACES)
    return tiles.view(np.uint8).ravel()


def untile(format: Format, tiles: np.ndarray) -> np.ndarray:
    """The exact inverse of `tile`, for (tiles, blocks) of `format.block`."""
    tiles = tiles.copy()
    _adjust(format, tiles, _BIT_PLACES.argsort())
    stored = np.empty((len(tiles), BLOCK, tiles.shape[1]), format.row)
    for name, _, _ in format.fields:
        stored[name] = tiles[name].transpose(0, 3, 1, 2)
    return stored.view(np.uint8).reshape(len(tiles) * BLOCK, -1)


# Five-bit formats keep the fifth bits apart. In this order, one shift puts four of them beside their codes.
_BIT_PLACES = np.arange(32) % 4 * 8 + np.arange(32) // 4
_BITS_OF_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")


def _adjust(format: Format, tiles: np.ndarray, bit_places: np.ndarray) -> None:
    """Apart from their order, tiles differ from files in these two ways."""
    if format is Q8_0:
        tiles["codes"] ^= 0x80808080  # signed in files, but the fastest instruction wants them unsigned
    if format in (Q5_0, Q5_1):
        moved = (_BITS_OF_BYTE @ (1 << bit_places).reshape(4, 8).T).T.astype(np.uint32)  # (4 bytes, 256)
        bytes_of_words = tiles["fifth_bits"].view(np.uint8)
        tiles["fifth_bits"] = sum(moved[i].take(bytes_of_words[..., i::4]) for i in range(4))
