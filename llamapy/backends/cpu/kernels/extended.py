"""The token-by-token operations that LLaMA lacks. `backends/reference_extended.py` defines them."""

import math

from numba import float32

from ....quant.formats import BLOCK
from ..abi import Floats, Ints, Job, Rows
from .exponential import exp
from .language import inline, row
from .operators import clear_padding
from .simd import Vector, load, maximum, minimum, store


def scale(job: Job, out: Rows, x: Rows, factor: Floats) -> None:
    for i in range(job.first * out.stride, job.last * out.stride, BLOCK):
        store(out.data + i, load(x.data + i, BLOCK) * factor[0])


def scale_by_position(job: Job, out: Rows, x: Rows, strength: float, period: int, positions: Ints) -> None:
    for token in range(job.first, job.last):
        factor = 1 + strength * math.log(float32(1 + positions[token] // period))
        for i in range(0, out.stride, BLOCK):
            store(row(out, token) + i, load(row(x, token) + i, BLOCK) * factor)


def softcap(job: Job, out: Rows, x: Rows, cap: float) -> None:
    for i in range(job.first * out.stride, job.last * out.stride, BLOCK):
        values = load(x.data + i, BLOCK)
        tanh = 1.0 - 2.0 / (1.0 + exp(values * (2 / cap)))
        store(out.data + i, tanh * cap + values * 0.0)  # an infinity must still show, so it becomes NaN


@inline
def times_sigmoid(x: Vector, of: Vector) -> Vector:
    return x / (1.0 + exp(-of))


def geglu(job: Job, out: Rows, gate: Rows, up: Rows) -> None:
    """(1 + tanh(x)) / 2 is the sigmoid of 2x."""
    for i in range(job.first * out.stride, job.last * out.stride, BLOCK):
        g = load(gate.data + i, BLOCK)
        curve = (g + g * g * g * 0.044715) * (8 / math.pi) ** 0.5
        store(out.data + i, times_sigmoid(g, curve) * load(up.data + i, BLOCK))


def clamped_swiglu(job: Job, out: Rows, gate: Rows, up: Rows) -> None:
    for i in range(job.first * out.stride, job.last * out.stride, BLOCK):
        g, u = minimum(load(gate.data + i, BLOCK), 7.0), load(up.data + i, BLOCK)
        store(out.data + i, times_sigmoid(g, g * 1.702) * (maximum(minimum(u, 7.0), -7.0) + 1.0))


def columns(job: Job, out: Rows, x: Rows, start: int, stop: int) -> None:
    for token in range(job.first, job.last):
        clear_padding(out, token)
        for i in range(stop - start):
            row(out, token)[i] = row(x, token)[start + i]


def unpair(job: Job, out: Rows, x: Rows, head_size: int) -> None:
    for token in range(job.first, job.last):
        clear_padding(out, token)
        for head in range(x.width // head_size):
            pairs, halves = row(x, token) + head * head_size, row(out, token) + head * head_size
            for i in range(head_size // 2):
                halves[i], halves[head_size // 2 + i] = pairs[2 * i], pairs[2 * i + 1]
