"""Rounding floats to codes, 32 at a time: activations at every step, and weights once."""

from numba import float32, int32

from ....quant import BLOCK
from ..abi import ACTIVATION_SCALE, ACTIVATION_TERMS, LARGEST_HALF, Bytes, Floats, Job, Rows, activation_words
from .language import as_bytes, as_halves, as_words, inline, row
from .simd import (
    ROUNDER,
    Vector,
    float_bits,
    fma,
    from_bits,
    load,
    max_lanes,
    maximum,
    minimum,
    narrow,
    scalar,
    store,
    sum_lanes,
    to_integer,
    where_less,
)

_activation_words = inline(activation_words)


@inline
def largest_magnitude(values: Vector) -> Vector:
    """Without their signs, floats order as integers do, and a NaN beats them all."""
    return from_bits(max_lanes(float_bits(values) & 0x7FFFFFFF))


def quantize_activations(job: Job, out: Rows, x: Rows, zero_point: int, run: int) -> None:
    """Each 32 become int8 codes, their scale, and for each run what the weights' zero point adds to a
    product. Weights without a zero point need the activations' sum instead."""
    words = _activation_words(run)
    for token in range(job.first, job.last):
        for index in range(x.stride // BLOCK):
            source, block = row(x, token) + index * BLOCK, row(out, token) + index * words
            values, terms = load(source, BLOCK), as_words(block) + ACTIVATION_TERMS
            largest = maximum(largest_magnitude(values), 1e-30)
            rounded, scale = fma(values, 127.0 / largest, ROUNDER), largest * (1 / 127)
            store(as_bytes(block), float_bits(rounded))
            store(block + ACTIVATION_SCALE, scale)
            total = sum_lanes(rounded - ROUNDER)
            terms[0] = int32(scalar(total)) * -zero_point
            if zero_point == 0:
                store(block + ACTIVATION_TERMS, total * scale)
            elif run < BLOCK:
                second_half = fma(load(source + 16, 16), 127.0 / largest, ROUNDER) - ROUNDER
                terms[1] = int32(scalar(sum_lanes(second_half))) * -zero_point
                terms[0] -= terms[1]


def narrow_activations(job: Job, out: Rows, x: Rows) -> None:
    for token in range(job.first, job.last):
        narrow(row(out, token), row(x, token), x.stride)


# These write GGUF's blocks, and round as it does. They tell whether the format could hold the weights.


def quantize_q8_0(out: Bytes, weights: Floats, count: int) -> bool:
    for start in range(0, count, BLOCK):
        values = load(weights + start, BLOCK)
        scale = largest_magnitude(values) / 127.0
        if not scalar(scale) <= LARGEST_HALF:
            return False
        steps = values * _inverse(scalar(scale))
        store(as_halves(out), scale)
        store(out + 2, to_integer(steps + where_less(steps, 0.0, -0.49999997, 0.49999997)))
        out += 2 + BLOCK
    return True


def quantize_q4_0(out: Bytes, weights: Floats, count: int) -> bool:
    for start in range(0, count, BLOCK):
        largest, extreme = scalar(largest_magnitude(load(weights + start, BLOCK))), start
        if not largest <= 8 * LARGEST_HALF:
            return False
        while abs(weights[extreme]) < largest:
            extreme += 1
        scale = load(weights + extreme, 1) / -8.0  # codes reach from -8 to 7: the extreme gets the long side
        inverse = _inverse(scalar(scale))
        low = minimum(to_integer(load(weights + start, 16) * inverse + 8.5), 15)
        high = minimum(to_integer(load(weights + start + 16, 16) * inverse + 8.5), 15)
        store(as_halves(out), scale)
        store(out + 2, low | high << 4)
        out += 2 + BLOCK // 2
    return True


@inline
def _inverse(scale: float) -> float:
    return float32(1) / scale if abs(scale) > 1e-30 else float32(0)
