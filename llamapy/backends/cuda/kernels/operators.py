"""The operations that treat each token on its own. `backends/reference.py` has their formulas.

Most take a thread for each number of the output.
"""

import math
from typing import NamedTuple

from numba import cuda
from numpy import float32

from ..primitives import inline, kernel
from .warps import MAX_THREADS, ZERO, Array, Rounded, block_sum, column_and_row, natural, put, round_to_int8

COLUMNS = 256  # threads in such a block
_GELU_SLOPE = float32((8 / math.pi) ** 0.5)


class Step(NamedTuple):
    """The batch. It is filled up to a power of two with idle rows, whose slot is -1."""

    tokens: Array  # (capacity,), and so are the next four
    positions: Array
    slots: Array
    wanted: Array  # the rows that want logits
    tables: Array  # where in `pages` those of each row's sequence start
    pages: Array


@kernel(MAX_THREADS)
def rmsnorm(out: Array, rounded: Rounded, x: Array, weight: Array, width: int, epsilon: float32) -> None:
    """A block for each token."""
    token, squares = natural(cuda.blockIdx.x), ZERO
    for column in range(cuda.threadIdx.x, x.shape[1], cuda.blockDim.x):
        squares += x[token, column] * x[token, column]
    scale = float32(1) / math.sqrt(block_sum(squares) / float32(width) + epsilon)
    for column in range(cuda.threadIdx.x, x.shape[1], cuda.blockDim.x):
        put(out, rounded, token, column, x[token, column] * scale * weight[0, column])


@kernel(COLUMNS)
def rmsnorm_heads(out: Array, x: Array, weight: Array, width: int, epsilon: float32, size: int) -> None:
    column, token = column_and_row()
    if column < width:
        place, squares = column % size, ZERO
        for other in range(column - place, column - place + size):
            squares += x[token, other] * x[token, other]
        normed = x[token, column] / math.sqrt(squares / float32(size) + epsilon)
        out[token, column] = normed * weight[0, place]
    elif column < out.shape[1]:
        out[token, column] = ZERO


@kernel(COLUMNS)
def rotations(out: Array, frequencies: Array, magnitude: Array, width: int, step: Step) -> None:
    column, token = column_and_row()
    if column < width:
        angle = float32(step.positions[token]) * frequencies[0, column // 2]
        out[token, column] = magnitude[0, column] * (math.sin(angle) if column % 2 else math.cos(angle))
    elif column < out.shape[1]:
        out[token, column] = ZERO


@inline
def turned(x: Array, rotations: Array, token: int, head_start: int, place: int) -> float32:
    """One number of a head, after RoPE."""
    cos, sin = rotations[token, place & ~1], rotations[token, place | 1]
    own, partner = x[token, head_start + place], x[token, head_start + (place ^ 1)]
    return own * cos + partner * (sin if place % 2 else -sin)


@kernel(COLUMNS)
def rope(out: Array, x: Array, rotations: Array, width: int, size: int) -> None:
    column, token = column_and_row()
    if column < out.shape[1]:
        place = column % size
        out[token, column] = turned(x, rotations, token, column - place, place) if column < width else ZERO


@kernel(COLUMNS)
def add(out: Array, a: Array, b: Array) -> None:
    column, token = column_and_row()
    if column < out.shape[1]:
        out[token, column] = a[token, column] + b[token, column]


@inline
def times_sigmoid(x: float32, of: float32) -> float32:
    return x / (float32(1) + math.exp(min(-of, float32(88))))  # any more would overflow


@kernel(COLUMNS)
def swiglu(out: Array, rounded: Rounded, gate: Array, up: Array) -> None:
    column, token = column_and_row()
    if column < out.shape[1]:
        g = gate[token, column]
        put(out, rounded, token, column, times_sigmoid(g, g) * up[token, column])


@kernel(COLUMNS)
def geglu(out: Array, rounded: Rounded, gate: Array, up: Array) -> None:
    column, token = column_and_row()
    if column < out.shape[1]:
        g = gate[token, column]
        curve = (g + float32(0.044715) * g * g * g) * _GELU_SLOPE
        put(out, rounded, token, column, times_sigmoid(g, curve) * up[token, column])


@kernel(COLUMNS)
def scale(out: Array, x: Array, factor: Array) -> None:
    column, token = column_and_row()
    if column < out.shape[1]:
        out[token, column] = x[token, column] * factor[0, 0]


@kernel(COLUMNS)
def softcap(out: Array, x: Array, cap: float32) -> None:
    column, token = column_and_row()
    if column < out.shape[1]:
        value = x[token, column]
        out[token, column] = cap * math.tanh(value / cap) + value * ZERO  # an infinity becomes NaN, and shows


@kernel(COLUMNS)
def keep_wanted(out: Array, x: Array, step: Step) -> None:
    column, kept = column_and_row()
    if column < out.shape[1]:
        out[kept, column] = x[step.wanted[kept], column]


@kernel(COLUMNS)
def quantize(rounded: Rounded, x: Array) -> None:
    """For an input that its own kernel has not rounded."""
    column, token = column_and_row()
    if column < x.shape[1]:
        round_to_int8(rounded, token, column, x[token, column])
