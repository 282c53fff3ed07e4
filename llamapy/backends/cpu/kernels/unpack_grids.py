"""Reading IQ1, IQ2 and IQ3. They differ only in where they keep their indices, signs and factors.

An index picks a point of the grid: a size from 0 to 7 for each of four or eight weights. With the weight's
sign as a fourth bit, that is the number of one of the format's `levels`.
"""

import numpy as np

from ....quant.formats import IQ3_S, IQ3_XXS, Format
from ..abi import Bytes
from .fields import NIBBLES, Unpacker, from_bit, halves, level_codes, offsets, words
from .language import inline
from .simd import Vector, from_half_bits, gather_from, to_float


def grid_words(format: Format) -> list[int]:
    """A word for each point. Its low nibbles are the first four sizes, and its high ones any others."""
    import gguf.quants

    definition = getattr(gguf.quants, format.name.upper())
    definition.init_grid()
    sizes = np.searchsorted(definition.grid_map, definition.grid).reshape(definition.grid_shape[0], -1, 4)
    nibbles = sizes << np.array([[0], [4]])[: sizes.shape[1]]
    return nibbles.sum(axis=1).astype(np.uint8).view(np.int32).ravel().tolist()


@inline
def with_parity(seven: Vector) -> Vector:
    """Eight signs from the lowest seven bits. The eighth makes the number of negative ones even."""
    seven = seven & 127
    folded = seven ^ (seven << 4)
    folded = folded ^ (folded << 2)
    return seven | ((folded ^ (folded << 1)) & 128)


@inline
def _in_bytes(signs: Vector) -> Vector:
    """Each of the lowest four bits becomes the fourth bit of a byte. The product has four shifted copies."""
    return ((signs & 15) * 0x01020408) & 0x08080808


def grid_unpacker(format: Format) -> Unpacker:
    scale_at, factors_at, high_bits_at, signs_at = offsets(format, "scale", "factors", "high_bits", "signs")
    grid, levels = gather_from(grid_words(format)), level_codes(format)
    words_per_point = 1 if format in (IQ3_XXS, IQ3_S) else 2

    # Each of these gives a point's index, and the signs of the eight columns that it lies in.

    @inline
    def iq1_s(block: Bytes, point: int, row: int, lanes: int) -> tuple[Vector, Vector]:
        half = from_bit(block + high_bits_at, point // 4 * 16, row, lanes)
        high = (half >> (point % 4 * 3)) & 7
        return low_byte(block, point, row, lanes) | (high << 8), -((half >> 15) & 1)

    @inline
    def iq1_m(block: Bytes, point: int, row: int, lanes: int) -> tuple[Vector, Vector]:
        nibble = from_bit(block + high_bits_at, point * 4, row, lanes)
        return low_byte(block, point, row, lanes) | ((nibble & 7) << 8), -((nibble >> 3) & 1)

    @inline
    def iq2_xxs(block: Bytes, point: int, row: int, lanes: int) -> tuple[Vector, Vector]:
        """A word of indices takes turns with one of signs, whose top nibble is the factor."""
        signs = words(block, point // 4 * 2 + 1, row, lanes) >> (point % 4 * 7)
        return low_byte(block, point // 4 * 8 + point % 4, row, lanes), with_parity(signs)

    @inline
    def iq2_xs(block: Bytes, point: int, row: int, lanes: int) -> tuple[Vector, Vector]:
        half = from_bit(block, point * 16, row, lanes)
        return half & 511, with_parity(half >> 9)

    @inline
    def iq2_s(block: Bytes, point: int, row: int, lanes: int) -> tuple[Vector, Vector]:
        high = from_bit(block + high_bits_at, point * 2, row, lanes) & 3
        return low_byte(block, point, row, lanes) | (high << 8), from_bit(
            block + signs_at, point * 8, row, lanes
        )

    @inline
    def iq3_xxs(block: Bytes, point: int, row: int, lanes: int) -> tuple[Vector, Vector]:
        signs = words(block + signs_at, point // 8, row, lanes) >> (point // 2 % 4 * 7)
        return low_byte(block, point, row, lanes), with_parity(signs)

    @inline
    def iq3_s(block: Bytes, point: int, row: int, lanes: int) -> tuple[Vector, Vector]:
        high = from_bit(block + high_bits_at, point, row, lanes) & 1
        signs = from_bit(block + signs_at, point // 2 * 8, row, lanes)
        return low_byte(block, point, row, lanes) | (high << 8), signs

    @inline
    def low_byte(block: Bytes, index: int, row: int, lanes: int) -> Vector:
        return from_bit(block, index * 8, row, lanes) & 255

    # Each of these gives the block's scale, and a run's factor s. The run's scale is 2s + 1 times a `unit`.

    @inline
    def iq1_s_factor(block: Bytes, run: int, row: int, lanes: int) -> tuple[Vector, Vector]:
        return halves(block + scale_at, 0, row, lanes), from_bit(
            block + high_bits_at, run * 16 + 12, row, lanes
        ) & 7

    @inline
    def iq1_m_factor(block: Bytes, run: int, row: int, lanes: int) -> tuple[Vector, Vector]:
        """Each 16 bits have four factors, and then a nibble of the scale."""
        low, high = words(block + factors_at, 0, row, lanes), words(block + factors_at, 1, row, lanes)
        bits = ((low >> 12) & 0xF) | ((low >> 24) & 0xF0) | ((high >> 4) & 0xF00) | ((high >> 16) & 0xF000)
        return from_half_bits(bits), from_bit(block + factors_at, run // 4 * 16 + run % 4 * 3, row, lanes) & 7

    @inline
    def iq2_xxs_factor(block: Bytes, run: int, row: int, lanes: int) -> tuple[Vector, Vector]:
        return halves(block + scale_at, 0, row, lanes), words(block, 2 * run + 1, row, lanes) >> 28

    @inline
    def iq3_xxs_factor(block: Bytes, run: int, row: int, lanes: int) -> tuple[Vector, Vector]:
        return halves(block + scale_at, 0, row, lanes), words(block + signs_at, run, row, lanes) >> 28

    @inline
    def nibble_factor(block: Bytes, run: int, row: int, lanes: int) -> tuple[Vector, Vector]:
        return halves(block + scale_at, 0, row, lanes), from_bit(block + factors_at, run * 4, row, lanes) & 15

    read_point, read_factor, unit = {
        "iq1_s": (iq1_s, iq1_s_factor, 1 / 8),
        "iq1_m": (iq1_m, iq1_m_factor, 1 / 8),
        "iq2_xxs": (iq2_xxs, iq2_xxs_factor, 1 / 8),
        "iq2_xs": (iq2_xs, nibble_factor, 1 / 8),
        "iq2_s": (iq2_s, nibble_factor, 1 / 8),
        "iq3_xxs": (iq3_xxs, iq3_xxs_factor, 1 / 2),
        "iq3_s": (iq3_s, nibble_factor, 1.0),
    }[format.name]

    @inline
    def codes(block: Bytes, i: int, row: int, lanes: int) -> tuple[Vector, Vector]:
        """Eight columns at once, because looking a point up takes longer than all else."""
        index, signs = read_point(block, i // words_per_point, row, lanes)
        first = grid(index)
        if words_per_point == 2:
            first, second = first & NIBBLES, (first >> 4) & NIBBLES
        else:
            second = grid(read_point(block, i + 1, row, lanes)[0])
        return levels(first | _in_bytes(signs)), levels(second | _in_bytes(signs >> 4))

    @inline
    def scale(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        block_scale, factor = read_factor(block, run, row, lanes)
        return block_scale * unit * to_float((factor << 1) | 1)

    return Unpacker(codes, scale, scale, in_pairs=True)
