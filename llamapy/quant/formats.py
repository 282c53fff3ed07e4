"""The weight formats, and the tiled order in which the kernels read a matrix.

A matrix is (outputs, inputs). Files store it row by row. For the kernels it is padded with zeros and cut
into blocks of 32 rows, and the blocks of the same rows follow each other to make a tile. Inside a block
the *row* varies fastest, so one vector load brings a few columns of many rows. Each vector lane then
works on a row of its own, and a product needs no sum across lanes.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

BLOCK = 32


def padded(size: int, multiple: int = BLOCK) -> int:
    return -(-size // multiple) * multiple


def padded_floats(values: np.ndarray) -> np.ndarray:
    """As float32, with zeros to fill the last block of each row."""
    return np.pad(values.astype(np.float32), [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % BLOCK)])


def aligned_zeros(size: int) -> np.ndarray:
    """`size` zero bytes that start a cache line. The system provides the memory as it is touched."""
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


@dataclass(frozen=True)
class Format:
    """Floats are stored as they are. A quantised weight is `(code - zero_point) * scale`, or, where there
    is no zero point, `code * scale + minimum`. Names and fields are GGUF's."""

    name: str
    fields: tuple[tuple[str, type, int], ...]  # (name, element, count): what one row has in a block
    columns: int = BLOCK  # of a block
    zero_point: int = 0
    run: int = BLOCK  # weights under one scale
    bits: int = 0  # of a code

    @property
    def quantized(self) -> bool:
        return self.fields[0][0] != "values"

    @cached_property
    def row(self) -> np.dtype:
        """One row of a block, as files store it."""
        return np.dtype([(name, element, (count,)) for name, element, count in self.fields])

    @cached_property
    def block(self) -> np.dtype:
        """A block as the kernels read it: the codes come first, and each element once for every row."""
        fields = sorted(self.fields, key=lambda field: field[0] != "codes")
        return np.dtype([(name, element, (count, BLOCK)) for name, element, count in fields])

    def row_bytes(self, columns: int) -> int:
        whole = padded(columns, self.columns) if self.quantized else columns
        return whole * self.row.itemsize // self.columns

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """In the kernels' order, where a vector is flat and a matrix is in tiles."""
        if len(shape) == 1:
            return self.row_bytes(shape[0])
        rows, columns = shape
        return padded(rows) * self.row_bytes(padded(columns))

    def decode(self, rows: np.ndarray) -> np.ndarray:
        """Stored rows, (rows, bytes), as (rows, columns) float32."""
        if self.quantized:
            import gguf

            with np.errstate(all="ignore"):
                return gguf.dequantize(rows, gguf.GGMLQuantizationType[self.name.upper()])
        if self is BF16:  # the top half of a float32
            return np.left_shift(rows.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        return rows.view(np.float16 if self is F16 else np.float32).astype(np.float32, copy=False)


_WORD, _HALF = np.uint32, np.uint16  # a word is what a vector lane holds: four codes, or eight of 4 bits
_SCALE, _MINIMUM = ("scale", _HALF, 1), ("minimum", _HALF, 1)

F32 = Format("f32", (("values", _WORD, 32),))
F16 = Format("f16", (("values", _HALF, 32),))
BF16 = Format("bf16", (("values", _WORD, 16),))
Q8_0 = Format("q8_0", (_SCALE, ("codes", _WORD, 8)), zero_point=128, bits=8)
Q4_0 = Format("q4_0", (_SCALE, ("codes", _WORD, 4)), zero_point=8, bits=4)
Q4_1 = Format("q4_1", (_SCALE, _MINIMUM, ("codes", _WORD, 4)), bits=4)
Q5_0 = Format("q5_0", (_SCALE, ("fifth_bits", _WORD, 1), ("codes", _WORD, 4)), zero_point=16, bits=5)
Q5_1 = Format("q5_1", (_SCALE, _MINIMUM, ("fifth_bits", _WORD, 1), ("codes", _WORD, 4)), bits=5)
# The K formats quantise the scales too: each run's is a small whole factor times the block's.
Q4_K = Format("q4_k", (_SCALE, _MINIMUM, ("factors", _WORD, 3), ("codes", _WORD, 32)), columns=256, bits=4)
Q5_K = Format("q5_k", (*Q4_K.fields[:3], ("high_bits", _WORD, 8), ("codes", _WORD, 32)), columns=256, bits=5)
Q6_K = Format(
    "q6_k",
    (("codes", _WORD, 32), ("high_bits", _WORD, 16), ("factors", _WORD, 4), _SCALE),
    columns=256,
    zero_point=32,
    run=16,
    bits=6,
)
FORMATS = {f.name: f for f in (F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K)}


@dataclass(frozen=True, eq=False)
class Matrix:
    format: Format
    shape: tuple[int, ...]  # (outputs, inputs), without the padding
    data: np.ndarray  # the tiles, as bytes

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Some rows as files store them: (stop - start, bytes)."""
        tiles = self.data.view(self.format.block).reshape(padded(self.shape[0]) // BLOCK, -1)
        rows = untile(self.format, tiles[start // BLOCK : padded(stop) // BLOCK])
        return rows[start % BLOCK :][: stop - start, : self.format.row_bytes(self.shape[1])]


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


# Column c's fifth bit goes to the byte that its code gets in a word, so that one shift lines up four.
_BIT_PLACES = np.arange(32) % 4 * 8 + np.arange(32) // 4
_BITS_OF_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")


def _adjust(format: Format, tiles: np.ndarray, bit_places: np.ndarray) -> None:
    """The two things in which tiles differ from files, order apart."""
    if format is Q8_0:
        tiles["codes"] ^= 0x80808080  # signed in files, but the fastest instruction wants them unsigned
    if format in (Q5_0, Q5_1):
        moved = (_BITS_OF_BYTE @ (1 << bit_places).reshape(4, 8).T).T.astype(_WORD)  # (byte of 4, its value)
        bytes_of_words = tiles["fifth_bits"].view(np.uint8)
        tiles["fifth_bits"] = sum(moved[i].take(bytes_of_words[..., i::4]) for i in range(4))
