"""The operations that treat each token on its own. `backends/reference.py` defines them.

A `Job` is the tokens that one thread is to do. `row(x, token)` points to a token's floats, and
`load(pointer, BLOCK)` takes 32 of them into a vector, on which arithmetic works as in NumPy.
"""

import math

from numba import float32

from ....quant.formats import BLOCK
from ..abi import Floats, Ints, Job, Rows
from .exponential import exp
from .language import inline, row
from .simd import fma, load, scalar, sqrt, store, sum_lanes, zeros


def rmsnorm(job: Job, out: Rows, x: Rows, weight: Floats, epsilon: float) -> None:
    for token in range(job.first, job.last):
        squares = zeros(1, BLOCK)
        for i in range(0, x.stride, BLOCK):
            values = load(row(x, token) + i, BLOCK)
            squares = fma(values, values, squares)
        scale = 1.0 / sqrt(sum_lanes(squares) / x.width + epsilon)
        for i in range(0, x.stride, BLOCK):
            store(row(out, token) + i, load(row(x, token) + i, BLOCK) * scale * load(weight + i, BLOCK))


def rotations(job: Job, out: Rows, frequencies: Floats, magnitude: Floats, positions: Ints) -> None:
    for token in range(job.first, job.last):
        clear_padding(out, token)
        turns = row(out, token)
        for pair in range(out.width // 2):
            angle = float32(positions[token]) * frequencies[pair]
            turns[2 * pair] = magnitude[2 * pair] * math.cos(angle)
            turns[2 * pair + 1] = magnitude[2 * pair + 1] * math.sin(angle)


def rope(job: Job, out: Rows, x: Rows, rotations: Rows) -> None:
    head_size = rotations.width
    for token in range(job.first, job.last):
        clear_padding(out, token)
        turns = row(rotations, token)
        for head in range(x.width // head_size):
            source, turned = row(x, token) + head * head_size, row(out, token) + head * head_size
            for pair in range(head_size // 2):
                a, b = source[2 * pair], source[2 * pair + 1]
                cos, sin = turns[2 * pair], turns[2 * pair + 1]
                turned[2 * pair], turned[2 * pair + 1] = a * cos - b * sin, a * sin + b * cos


def add(job: Job, out: Rows, a: Rows, b: Rows) -> None:
    for i in range(job.first * out.stride, job.last * out.stride, BLOCK):
        store(out.data + i, load(a.data + i, BLOCK) + load(b.data + i, BLOCK))


def swiglu(job: Job, out: Rows, gate: Rows, up: Rows) -> None:
    for i in range(job.first * out.stride, job.last * out.stride, BLOCK):
        g = load(gate.data + i, BLOCK)
        store(out.data + i, g / (1.0 + exp(-g)) * load(up.data + i, BLOCK))


def keep_wanted(job: Job, out: Rows, x: Rows, wanted: Ints) -> None:
    for kept in range(job.first, job.last):
        for i in range(0, x.stride, BLOCK):
            store(row(out, kept) + i, load(row(x, wanted[kept]) + i, BLOCK))


def copy(job: Job, out: Rows, x: Rows) -> None:
    for token in range(job.first, job.last):
        clear_padding(out, token)
        for i in range(x.width):
            row(out, token)[i] = row(x, token)[i]


def rmsnorm_heads(job: Job, out: Rows, x: Rows, weight: Floats, epsilon: float, head_size: int) -> None:
    """`rmsnorm` for each head on its own."""
    whole = head_size // BLOCK * BLOCK  # past a head's end lies the next head, where `rmsnorm` has zeros
    for token in range(job.first, job.last):
        clear_padding(out, token)
        for head in range(x.width // head_size):
            source, normed = row(x, token) + head * head_size, row(out, token) + head * head_size
            squares = zeros(1, BLOCK)
            for i in range(0, whole, BLOCK):
                squares = fma(load(source + i, BLOCK), load(source + i, BLOCK), squares)
            total = sum_lanes(squares)
            for i in range(whole, head_size):
                total = total + source[i] * source[i]
            scale = scalar(1.0 / sqrt(total / head_size + epsilon))
            for i in range(head_size):
                normed[i] = source[i] * scale * weight[i]


@inline
def clear_padding(out: Rows, token: int) -> None:
    """Other kernels read whole vectors, so a row must end in zeros. Its values are written after this."""
    store(row(out, token) + (out.stride - BLOCK), zeros(1, BLOCK))
