"""Reading the weights out of a block: all that differs between formats. Those with blocks of 256 columns
are in `unpack_wide.py` and `unpack_grids.py`.

Every function here gives a (1, lanes) vector, with one lane for each of the rows from `row` on.
"""

from dataclasses import replace

import numpy as np

from ....quant.formats import BLOCK, GRID_FORMATS, Format
from ..abi import Bytes
from .fields import FIFTH_BITS, NIBBLES, Unpacker, half_reader, halves, level_codes, offsets, words
from .language import as_floats, inline
from .simd import Vector, from_bits, from_half_bits, load, where_less
from .unpack_grids import grid_unpacker
from .unpack_wide import wide_unpacker

# A float format gives columns 2i and 2i + 1.


@inline
def f32(block: Bytes, i: int, row: int, lanes: int) -> tuple[Vector, Vector]:
    columns = as_floats(block) + 2 * i * BLOCK + row
    return load(columns, lanes), load(columns + BLOCK, lanes)


@inline
def f16(block: Bytes, i: int, row: int, lanes: int) -> tuple[Vector, Vector]:
    return halves(block, 2 * i, row, lanes), halves(block, 2 * i + 1, row, lanes)


@inline
def bf16(block: Bytes, i: int, row: int, lanes: int) -> tuple[Vector, Vector]:
    pairs = words(block, i, row, lanes)
    return from_bits(pairs << 16), from_bits(pairs & 0xFFFF0000)  # a bf16 is the top half of a float


FLOATS = {"f32": f32, "f16": f16, "bf16": bf16}


def plain_form(format: Format) -> Format:
    """What a tile is unpacked to when many tokens will read it: codes as bytes, and scales as floats."""
    runs = BLOCK // format.run
    fields = ("codes", np.uint32, 8), ("scale", np.float32, runs), ("minimum", np.float32, runs)
    return replace(format, name="plain", fields=fields[: 2 if format.zero_point else 3], columns=BLOCK)


def unpacker(format: Format) -> Unpacker:
    if format.columns == 256:
        return grid_unpacker(format) if format in GRID_FORMATS else wide_unpacker(format)
    names = "scale", "minimum", "factors", "fifth_bits", "exponent"
    scale_at, minimum_at, factors_at, fifth_bits_at, exponent_at = offsets(format, *names)
    scale, minimum, levels = half_reader(format, "scale"), half_reader(format, "minimum"), level_codes(format)

    @inline
    def plain_scale(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        return from_bits(words(block + scale_at, run, row, lanes))

    @inline
    def plain_minimum(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        return from_bits(words(block + minimum_at, run, row, lanes))

    @inline
    def q4(block: Bytes, i: int, row: int, lanes: int) -> Vector:
        """The low nibbles are the first 16 columns, and the high ones the rest."""
        return (words(block, i % 4, row, lanes) >> (i // 4 * 4)) & NIBBLES

    @inline
    def q5(block: Bytes, i: int, row: int, lanes: int) -> Vector:
        bits = words(block + fifth_bits_at, 0, row, lanes)
        lined_up = bits << (4 - i) if i < 4 else bits >> (i - 4)  # bit i of each byte is now its fifth
        return q4(block, i, row, lanes) | (lined_up & FIFTH_BITS)

    @inline
    def q4_levels(block: Bytes, i: int, row: int, lanes: int) -> Vector:
        return levels(q4(block, i, row, lanes))

    @inline
    def power_of_two(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        return from_bits(load(block + exponent_at + row, lanes) << 23) * 0.5

    @inline
    def nvfp4(block: Bytes, i: int, row: int, lanes: int) -> Vector:
        """Of every 16 columns, the low nibbles are the first eight."""
        return levels((words(block, i // 4 * 2 + i % 2, row, lanes) >> (i // 2 % 2 * 4)) & NIBBLES)

    @inline
    def fp8_scale(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        """Four bits of exponent and three of fraction, which fit inside a half. The byte 127 means 0."""
        byte = (words(block + factors_at, 0, row, lanes) >> (run * 8)) & 255
        return from_half_bits(where_less(byte ^ 127, 1, 0, byte & 127) << 7) * 128.0

    return {
        "plain": Unpacker(words, plain_scale, plain_minimum),
        "q8_0": Unpacker(words, scale, minimum),
        "q4_0": Unpacker(q4, scale, minimum),
        "q4_1": Unpacker(q4, scale, minimum),
        "q5_0": Unpacker(q5, scale, minimum),
        "q5_1": Unpacker(q5, scale, minimum),
        "iq4_nl": Unpacker(q4_levels, scale, minimum),
        "mxfp4": Unpacker(q4_levels, power_of_two, minimum),
        "nvfp4": Unpacker(nvfp4, fp8_scale, minimum),
    }[format.name]
