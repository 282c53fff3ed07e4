"""Rounding activations for a matmul, 32 at a time, at every step."""

from numba import int32

from ....quant.formats import BLOCK
from ..abi import ACTIVATION_SCALE, ACTIVATION_TERMS, Floats, Job, Rows, Words, activation_words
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
    product. Weights without a zero point need the codes' sum instead."""
    words = _activation_words(run)
    for token in range(job.first, job.last):
        for index in range(x.stride // BLOCK):
            source, block = row(x, token) + index * BLOCK, row(out, token) + index * words
            total, inverse = quantize_block(block, load(source, BLOCK), zero_point)
            if run < BLOCK:
                terms = as_words(block) + ACTIVATION_TERMS
                second_half = sum_lanes(fma(load(source + 16, 16), inverse, ROUNDER) - ROUNDER)
                _store_term(terms, total - second_half, zero_point)
                _store_term(terms + 1, second_half, zero_point)


@inline
def quantize_block(block: Floats, values: Vector, zero_point: int) -> tuple[Vector, Vector]:
    """As one run. Returns the codes' sum, and the scale's inverse."""
    largest = maximum(largest_magnitude(values), 1e-30)
    scale, inverse = largest * (1 / 127), 127.0 / largest
    rounded = fma(values, inverse, ROUNDER)
    total = sum_lanes(rounded - ROUNDER)
    store(as_bytes(block), float_bits(rounded))
    store(block + ACTIVATION_SCALE, scale)
    _store_term(as_words(block) + ACTIVATION_TERMS, total, zero_point)
    return total, inverse


@inline
def _store_term(term: Words, total: Vector, zero_point: int) -> None:
    if zero_point:
        term[0] = int32(scalar(total)) * -zero_point
    else:
        store(as_floats(term), total)


def narrow_activations(job: Job, out: Rows, x: Rows) -> None:
    for token in range(job.first, job.last):
        narrow(row(out, token), row(x, token), x.stride)
