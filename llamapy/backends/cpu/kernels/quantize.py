"""Rounding floats to codes, 32 at a time: activations at every step, and weights once."""

import math

from numba import float32, int32

from ....quant import BLOCK
from ..abi import ACTIVATION_SCALE, ACTIVATION_WORDS, ACTIVATION_ZERO_TERM, Bytes, Floats, Job, Rows
from .language import as_bytes, as_words, inline, row
from .simd import (
    ROUNDER,
    Vector,
    float_bits,
    fma,
    from_bits,
    load,
    max_lanes,
    maximum,
    scalar,
    store,
    sum_lanes,
)


@inline
def largest_magnitude(values: Vector) -> Vector:
    """Without their signs, floats order as integers do, and a NaN beats them all."""
    return from_bits(max_lanes(float_bits(values) & 0x7FFFFFFF))


def quantize_activations(job: Job, out: Rows, x: Rows, zero_point: int) -> None:
    """Each block becomes 32 int8 codes, their scale, and what the weights' zero point adds to a product."""
    for token in range(job.first, job.last):
        for index in range(x.stride // BLOCK):
            values, block = (
                load(row(x, token) + index * BLOCK, BLOCK),
                row(out, token) + index * ACTIVATION_WORDS,
            )
            largest = maximum(largest_magnitude(values), 1e-30)
            rounded = fma(values, 127.0 / largest, ROUNDER)
            store(as_bytes(block), float_bits(rounded))
            store(block + ACTIVATION_SCALE, largest * (1 / 127))
            as_words(block)[ACTIVATION_ZERO_TERM] = int32(scalar(sum_lanes(rounded - ROUNDER))) * -zero_point


# The weights must be finite. Both formats round as GGUF's of the same names do.


def quantize_q8_0(codes: Bytes, scales: Floats, weights: Floats, blocks: int) -> None:
    for index in range(blocks):
        block = weights + index * BLOCK
        scales[index] = scalar(largest_magnitude(load(block, BLOCK))) / float32(127)
        inverse = _inverse(scales[index])
        for i in range(BLOCK):
            steps = block[i] * inverse
            codes[index * BLOCK + i] = int32(steps + math.copysign(float32(0.49999997), steps)) + 128


def quantize_q4_0(codes: Bytes, scales: Floats, weights: Floats, blocks: int) -> None:
    for index in range(blocks):
        block = weights + index * BLOCK
        largest, extreme = scalar(largest_magnitude(load(block, BLOCK))), 0
        while abs(block[extreme]) < largest:
            extreme += 1
        scales[index] = block[extreme] / float32(
            -8
        )  # codes reach from -8 to 7: the extreme gets the long side
        inverse = _inverse(scales[index])
        for i in range(BLOCK):
            codes[index * BLOCK + i] = min(int32(block[i] * inverse + float32(8.5)), int32(15))


@inline
def _inverse(scale: float) -> float:
    return float32(1) / scale if abs(scale) > 1e-30 else float32(0)
