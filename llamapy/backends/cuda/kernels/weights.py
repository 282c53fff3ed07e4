"""Reading the tiles of `quant/tiles.py`, as they are in the `.bin`.

In a block the row varies fastest. So when each lane takes a row, a warp's load is one run of memory.
"""

from functools import cache
from typing import Any, NamedTuple

from numba import cuda
from numpy import float32, int8, uint32

from ....quant.formats import BF16, BLOCK, F16, F32, Q4_0, Q8_0, Format
from ..primitives import inline, kernel
from .operators import COLUMNS, Step
from .warps import WARP, Array, column_and_row


class Tiles(NamedTuple):
    words: Array  # (tiles, blocks, words of a block) uint32
    halves: Array  # the same, as float16


@inline
def _q8_0_codes(tiles: Tiles, tile: int, block: int, word: int, row: int) -> uint32:
    return uint32(tiles.words[tile, block, word * BLOCK + row] ^ 0x80808080)


@inline
def _q4_0_codes(tiles: Tiles, tile: int, block: int, word: int, row: int) -> uint32:
    """A nibble goes to the top of its byte, where flipping a bit takes off the zero point."""
    both = tiles.words[tile, block, word % 4 * BLOCK + row]
    return uint32(((both << 4 if word < 4 else both) & 0xF0F0F0F0) ^ 0x80808080)


@inline
def _f32(tiles: Tiles, tile: int, block: int, column: int, row: int) -> float32:
    return uint32(tiles.words[tile, block, column * BLOCK + row]).view(float32)


@inline
def _f16(tiles: Tiles, tile: int, block: int, column: int, row: int) -> float32:
    return float32(tiles.halves[tile, block, column * BLOCK + row])


@inline
def _bf16(tiles: Tiles, tile: int, block: int, column: int, row: int) -> float32:
    """A word holds two, and each is the top half of a float32."""
    both = tiles.words[tile, block, column // 2 * BLOCK + row]
    return uint32((both >> (column % 2 * 16)) << 16).view(float32)


CODES = {Q8_0: _q8_0_codes, Q4_0: _q4_0_codes}  # each gives four columns, as signed bytes
_FLOATS = {F32: _f32, F16: _f16, BF16: _bf16}
FORMATS = (*_FLOATS, *CODES)


@cache
def scale_reader(format: Format) -> Any:
    first_half = format.block.fields["scale"][1] // 2  # type: ignore[index]
    step = float32(2.0 ** (format.bits - 8))  # codes are read at the top of a byte

    @inline
    def scale(tiles: Tiles, tile: int, block: int, row: int) -> float32:
        return float32(tiles.halves[tile, block, first_half + row]) * step

    return scale


@cache
def weight_reader(format: Format) -> Any:
    if not format.quantized:
        return _FLOATS[format]
    codes, scale = CODES[format], scale_reader(format)

    @inline
    def weight(tiles: Tiles, tile: int, block: int, column: int, row: int) -> float32:
        code = int8(codes(tiles, tile, block, column // 4, row) >> (column % 4 * 8))
        return float32(code) * scale(tiles, tile, block, row)

    return weight


@cache
def embed(format: Format) -> Any:
    weight = weight_reader(format)

    @kernel(COLUMNS)
    def embed(out: Array, table: Tiles, step: Step) -> None:
        column, token = column_and_row()
        if column < out.shape[1]:
            row = step.tokens[token]
            out[token, column] = weight(table, row // BLOCK, column // BLOCK, column % BLOCK, row % BLOCK)

    return embed


@cache
def unpack(format: Format) -> Any:
    weight = weight_reader(format)

    @kernel(COLUMNS)
    def unpack(out: Array, tiles: Tiles, first_tile: int) -> None:
        """`out` is (inputs, some outputs), for cuBLAS. A thread has one block of one row."""
        row, block = column_and_row()
        if row < out.shape[1]:
            values = cuda.local.array(BLOCK, float32)  # all loads come first, and so overlap
            for column in range(BLOCK):
                values[column] = weight(tiles, first_tile + row // WARP, block, column, row % WARP)
            for column in range(BLOCK):
                out[block * BLOCK + column, row] = values[column]

    return unpack
