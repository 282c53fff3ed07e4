"""Rounding activations for a matmul, 32 at a time, at every step."""

from numba import int32

from ....quant.formats import BLOCK
from ..abi import ACTIVATION_SCALE, ACTIVATION_TERMS, Job, Rows, Words, activation_words
from .language import as_bytes, as_floats, as_words, inline, row
from .simd import (
    ROUNDER,
    Vector,
    float_bits,
    fma,
    from_bits,
    load,
    max_lanes,
    maximum,
    narrow,
    scalar,
    store,
    sum_lanes,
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
            if run < BLOCK:
                second_half = sum_lanes(fma(load(source + 16, 16), 127.0 / largest, ROUNDER) - ROUNDER)
                _store_term(terms + 1, second_half, scale, zero_point)
                total = total - second_half
            _store_term(terms, total, scale, zero_point)


@inline
def _store_term(term: Words, total: Vector, scale: Vector, zero_point: int) -> None:
    if zero_point:
        term[0] = int32(scalar(total)) * -zero_point
    else:
        store(as_floats(term), total * scale)


def narrow_activations(job: Job, out: Rows, x: Rows) -> None:
    for token in range(job.first, job.last):
        narrow(row(out, token), row(x, token), x.stride)
