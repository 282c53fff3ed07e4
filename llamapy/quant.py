"""The weight formats, and the tiled order in which a matrix is stored.

A matrix is (outputs, inputs), padded with zeros to multiples of 32 and cut into blocks of 32 x 32.
The blocks of the same 32 rows follow each other, and make a tile. Inside a block the *row* varies
fastest, so one vector load brings a few columns of many rows. Each vector lane then works on a row
of its own, and a product needs no sum across lanes.
"""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module

import numpy as np

BLOCK = 32


def padded(size: int, multiple: int = BLOCK) -> int:
    return -(-size // multiple) * multiple


def aligned_zeros(size: int) -> np.ndarray:
    """`size` zero bytes that start a cache line. The system provides the memory as it is touched."""
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


@dataclass(frozen=True)
class Format:
    """Floats are stored as they are. A quantised weight is `(code - zero_point) * scale`,
    with one scale for the 32 weights that a row has in a block."""

    name: str
    bits: int
    element: type  # a float's bits, or a byte that holds one or two codes
    group: int  # how many elements of one row lie side by side
    zero_point: int = 0

    @property
    def quantized(self) -> bool:
        return self.element is np.uint8

    @property
    def value_type(self) -> type:
        """What the elements mean. NumPy has no bfloat16, and the library that adds it is slow to import."""
        return import_module("ml_dtypes").bfloat16 if self.name == "bf16" else self.element

    @cached_property
    def block(self) -> np.dtype:
        groups = BLOCK * self.bits // 8 // (self.group * np.dtype(self.element).itemsize)
        values = ("values", self.element, (groups, BLOCK, self.group))  # (group, row, element)
        return np.dtype([values, ("scales", np.float16, BLOCK)] if self.quantized else [values])

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """A vector is stored flat, and a matrix in tiles."""
        if len(shape) == 1:
            return shape[0] * self.bits // 8
        rows, columns = shape
        return padded(rows) * padded(columns) // BLOCK**2 * self.block.itemsize


F32 = Format("f32", 32, np.float32, group=1)
F16 = Format("f16", 16, np.float16, group=1)
BF16 = Format("bf16", 16, np.uint16, group=2)
Q8_0 = Format("q8_0", 8, np.uint8, group=4, zero_point=128)
Q4_0 = Format("q4_0", 4, np.uint8, group=4, zero_point=8)
FORMATS = {format.name: format for format in (F32, F16, BF16, Q8_0, Q4_0)}


@dataclass(frozen=True, eq=False)
class Matrix:
    format: Format
    shape: tuple[int, ...]  # (outputs, inputs), without the padding
    data: np.ndarray  # the tiles, as bytes

    def rows(self, start: int, stop: int) -> np.ndarray:
        """The values of some rows: (stop - start, inputs), float32."""
        tiles = self.data.view(self.format.block).reshape(padded(self.shape[0]) // BLOCK, -1)
        values, scales = untile(self.format, tiles[start // BLOCK : padded(stop) // BLOCK])
        values = values.astype(np.float32)
        if scales is not None:
            values = (values - self.format.zero_point) * scales.repeat(BLOCK, axis=1)
        return values[start % BLOCK :][: stop - start, : self.shape[1]]


def tile(format: Format, values: np.ndarray, scales: np.ndarray | None = None) -> np.ndarray:
    """Put padded (rows, columns) floats, or codes with their (rows, columns / 32) scales, in tile order."""
    tiles = np.empty((values.shape[0] // BLOCK, values.shape[1] // BLOCK), format.block)
    values = values.reshape(len(tiles), BLOCK, tiles.shape[1], BLOCK)  # (tile, row, block, column)
    if format.bits == 4:
        values = values[..., :16] | values[..., 16:] << 4
    _groups(format, tiles["values"])[..., 0] = _groups(format, values).transpose(0, 2, 3, 1)
    if scales is not None:
        tiles["scales"] = scales.reshape(len(tiles), BLOCK, -1).transpose(0, 2, 1)
    return tiles


def untile(format: Format, tiles: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The exact inverse of `tile`."""
    rows = len(tiles) * BLOCK
    groups = _groups(format, tiles["values"])[..., 0].transpose(0, 3, 1, 2)  # (tile, row, block, group)
    values: np.ndarray = np.ascontiguousarray(groups).view(format.value_type)
    if format.bits == 4:
        values = np.concatenate([values & 15, values >> 4], axis=-1)
    scales = tiles["scales"].transpose(0, 2, 1).reshape(rows, -1) if format.quantized else None
    return values.reshape(rows, -1), scales


def _groups(format: Format, elements: np.ndarray) -> np.ndarray:
    """Each group as one integer, which NumPy moves much faster than its elements one by one."""
    return elements.view(f"u{format.group * elements.itemsize}")
