"""Reading the weights out of a block: all that differs between formats.

Every function here gives a (1, lanes) vector, with one lane for each of the rows from `row` on.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....quant.formats import BLOCK, FP4_NUMBERS, MXFP4, Format
from ..abi import Bytes
from .language import as_floats, as_halves, as_words, inline
from .simd import Vector, from_bits, load, look_up, to_float

NIBBLES = 0x0F0F0F0F
FIFTH_BITS = 0x10101010
fp4_codes = look_up([number + MXFP4.zero_point for number in FP4_NUMBERS])


@inline
def words(field: Bytes, index: int, row: int, lanes: int) -> Vector:
    return load(as_words(field) + index * BLOCK + row, lanes)


@inline
def halves(field: Bytes, index: int, row: int, lanes: int) -> Vector:
    return load(as_halves(field) + index * BLOCK + row, lanes)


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


class Unpacker(NamedTuple):
    """A quantised format. Each function takes (block, index, row, lanes)."""

    codes: Callable[..., Vector]  # of the four columns from 4 * index on, a byte each
    scale: Callable[..., Vector]  # of the run with that index
    minimum: Callable[..., Vector]  # likewise; only for formats without a zero point


def plain_form(format: Format) -> Format:
    """What a tile is unpacked to when many tokens will read it: codes as bytes, and scales as floats."""
    fields = ("codes", np.uint32, 8), ("scale", np.float32, BLOCK // format.run), ("minimum", np.float32, 1)
    return replace(format, name="plain", fields=fields[: 2 if format.zero_point else 3], columns=BLOCK)


def unpacker(format: Format) -> Unpacker:
    offsets = {name: field[1] for name, field in (format.block.fields or {}).items()}
    scale_at, minimum_at, factors_at, fifth_bits_at, high_bits_at, exponent_at = (
        offsets.get(name, 0)
        for name in ("scale", "minimum", "factors", "fifth_bits", "high_bits", "exponent")
    )

    @inline
    def scale(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        return halves(block + scale_at, 0, row, lanes)

    @inline
    def minimum(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        return halves(block + minimum_at, 0, row, lanes)

    @inline
    def plain_scale(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        return from_bits(words(block + scale_at, run, row, lanes))

    @inline
    def plain_minimum(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        return from_bits(words(block + minimum_at, 0, row, lanes))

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
    def q4_k(block: Bytes, i: int, row: int, lanes: int) -> Vector:
        """Of every 64 columns, the low nibbles are the first 32."""
        return (words(block, i // 16 * 8 + i % 8, row, lanes) >> (i // 8 % 2 * 4)) & NIBBLES

    @inline
    def q5_k(block: Bytes, i: int, row: int, lanes: int) -> Vector:
        """Each byte of the high bits has one bit for each of the eight runs."""
        bits = words(block + high_bits_at, i % 8, row, lanes) >> (i // 8)
        return q4_k(block, i, row, lanes) | ((bits << 4) & FIFTH_BITS)

    @inline
    def q6_k(block: Bytes, i: int, row: int, lanes: int) -> Vector:
        """Of every 128 columns, the low nibbles are the first 64, and a byte of high bits serves four."""
        low = words(block, i // 32 * 16 + i % 16, row, lanes) >> (i // 16 % 2 * 4)
        high = words(block + high_bits_at, i // 32 * 8 + i % 8, row, lanes) >> (i // 8 % 4 * 2)
        return (low & NIBBLES) | ((high << 4) & 0x30303030)

    @inline
    def six_bit_factor(block: Bytes, word: int, run: int, row: int, lanes: int) -> Vector:
        """Word 0 is for scales and 1 for minimums. The first four runs have a byte's low six bits each.
        The others have those bytes' top two bits, above a nibble of word 2."""
        byte = words(block + factors_at, word, row, lanes) >> (run % 4 * 8)
        nibble = words(block + factors_at, 2, row, lanes) >> (run % 4 * 8 + word * 4)
        late = -(run // 4)  # all ones or none: around a branch, the compiler would spill the sums
        return to_float((byte & (63 & ~late)) | (nibble & (15 & late)) | ((byte >> 2) & (48 & late)))

    @inline
    def k_scale(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        return scale(block, run, row, lanes) * six_bit_factor(block, 0, run, row, lanes)

    @inline
    def k_minimum(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        return minimum(block, run, row, lanes) * -1.0 * six_bit_factor(block, 1, run, row, lanes)

    @inline
    def q6_k_scale(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        byte = (words(block + factors_at, run // 4, row, lanes) >> (run % 4 * 8)) & 255
        return scale(block, run, row, lanes) * (to_float(byte ^ 128) - 128.0)  # the factor is signed

    @inline
    def mxfp4(block: Bytes, i: int, row: int, lanes: int) -> Vector:
        return fp4_codes(q4(block, i, row, lanes))

    @inline
    def power_of_two(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        return from_bits(load(block + exponent_at + row, lanes) << 23) * 0.5

    return {
        "plain": Unpacker(words, plain_scale, plain_minimum),
        "q8_0": Unpacker(words, scale, minimum),
        "q4_0": Unpacker(q4, scale, minimum),
        "q4_1": Unpacker(q4, scale, minimum),
        "q5_0": Unpacker(q5, scale, minimum),
        "q5_1": Unpacker(q5, scale, minimum),
        "q4_k": Unpacker(q4_k, k_scale, k_minimum),
        "q5_k": Unpacker(q5_k, k_scale, k_minimum),
        "q6_k": Unpacker(q6_k, q6_k_scale, minimum),
        "mxfp4": Unpacker(mxfp4, power_of_two, minimum),
    }[format.name]
