"""Rounding weights to q8_0 and q4_0, several times as fast as `rounding.py` could.

Each kernel tells whether the format could hold them. With four bits, the choice of a block's scale matters.
So several are tried at once, one in each lane.
"""

from numba import float32

from ....quant.formats import BLOCK
from ..abi import MAX_HALF, Bytes, Floats
from .language import as_halves, inline
from .quantize import largest_magnitude
from .simd import (
    ROUNDER,
    Vector,
    lane_numbers,
    load,
    max_lanes,
    maximum,
    minimum,
    scalar,
    store,
    to_integer,
    where_less,
    zeros,
)

Q4_BYTES = 2 + BLOCK // 2
LARGEST_Q4 = 6 * MAX_HALF  # for any scale that a search may find to fit a half


def quantize_q8_0(out: Bytes, weights: Floats, count: int) -> bool:
    """It rounds as llama.cpp does."""
    for start in range(0, count, BLOCK):
        values = load(weights + start, BLOCK)
        scale = largest_magnitude(values) / 127.0
        if not scalar(scale) <= MAX_HALF:
            return False
        steps = values * _inverse(scalar(scale))
        store(as_halves(out), scale)
        store(out + 2, to_integer(steps + where_less(steps, 0.0, -0.49999997, 0.49999997)))
        out += 2 + BLOCK
    return True


def quantize_q4_0(out: Bytes, weights: Floats, count: int) -> bool:
    """Round in 16 ways, fit a scale to each by least squares, and keep the one that errs least.

    Large weights count more, which measures better than treating all alike. Nothing here is fused or
    summed across lanes, so every CPU writes the same bytes.
    """
    reaches = -7.0 - lane_numbers(16) * 0.125  # codes go from -8 to 7: the extreme gets the long side
    for start in range(0, count, BLOCK):
        block = weights + start
        extreme = _extreme(block)
        if not abs(extreme) <= LARGEST_Q4:
            return False
        unit, matches, squares = _inverse(extreme), zeros(1, 16), zeros(1, 16) + 1e-30
        for column in range(BLOCK):
            weight = load(block + column, 1) * unit
            codes = _nearest_code(weight * reaches)
            counted = codes * (weight * weight + 0.2)
            matches, squares = matches + counted * weight, squares + counted * codes
        scales = matches / squares
        _store_q4(out, block, _where_largest(matches * scales, scales) * extreme)
        out += Q4_BYTES
    return True


@inline
def _extreme(block: Floats) -> float:
    """The weight that is farthest from zero, or a NaN."""
    values = load(block, BLOCK)
    largest = scalar(largest_magnitude(values))
    return largest if scalar(max_lanes(values)) == largest else -largest


@inline
def _nearest_code(steps: Vector) -> Vector:
    return minimum(maximum(steps, -8.0), 7.0) + ROUNDER - ROUNDER


@inline
def _where_largest(scores: Vector, values: Vector) -> Vector:
    """The value in the lane with the largest score."""
    return max_lanes(where_less(scores, max_lanes(scores), -3e38, values))


@inline
def _store_q4(out: Bytes, block: Floats, scale: Vector) -> None:
    store(as_halves(out), scale)
    inverse = _inverse(scalar(load(as_halves(out), 1)))
    low = to_integer(_nearest_code(load(block, 16) * inverse)) + 8
    high = to_integer(_nearest_code(load(block + 16, 16) * inverse)) + 8
    store(out + 2, low | high << 4)


@inline
def _inverse(scale: float) -> float:
    return float32(1) / scale if abs(scale) > 1e-30 else float32(0)
