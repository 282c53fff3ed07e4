"""What the threads of a warp, or of a block, do together. All of them must call these."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda
from numpy import float32, int32, uint8

from ....quant.formats import BLOCK
from ..primitives import exchange, inline

Array = Any  # in the GPU's memory. A tensor is (capacity, padded width) float32, with zeros for padding
WARP = 32
MAX_WARPS = 32  # in a block
MAX_THREADS = MAX_WARPS * WARP
ZERO = float32(0)  # numba would take a plain 0.0 for a float64, which most GPUs are slow at
ROUNDER = float32(1.5 * 2**23)  # adding it leaves the nearest whole number in a float's low bits


class Rounded(NamedTuple):
    """The input of the next quantised matmul. Each 32 activations are int8 codes and a scale."""

    wanted: bool
    codes: Array  # (tokens, columns) bytes
    words: Array  # the same, four at a time
    scales: Array  # (tokens, blocks)


@inline
def natural(index: int) -> int:
    """The same index, which the compiler now knows not to be negative. Or numba would check that at every
    load, in case it counted from the end: several times the work of the load."""
    return index & 0x7FFFFFFF


@inline
def column_and_row() -> tuple[int, int]:
    """In a launch with a thread for each number of a matrix."""
    column, row = cuda.grid(2)
    return natural(column), natural(row)


def _across(combine: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    combine = inline(combine)

    @inline
    def warp(value: float32) -> float32:
        for step in range(5):  # lanes 1, 2, 4, 8 and 16 apart
            value = combine(value, exchange(value, 1 << step))
        return value

    @inline
    def block(value: float32) -> float32:
        """Once in a kernel."""
        warps = cuda.shared.array(MAX_WARPS, float32)
        warps[cuda.threadIdx.x // WARP] = warp(value)
        cuda.syncthreads()
        lane = cuda.threadIdx.x % WARP
        return warp(warps[lane] if lane < cuda.blockDim.x // WARP else ZERO)

    return warp, block


warp_sum, block_sum = _across(lambda a, b: a + b)
warp_max, block_max = _across(lambda a, b: a if a > b or a != a else b)  # a NaN wins, and so shows


@inline
def round_to_int8(rounded: Rounded, token: int, column: int, value: float32) -> None:
    """A warp has one block of 32 columns."""
    largest = warp_max(abs(value)) + float32(1e-30)
    code = float32(value * (float32(127) / largest) + ROUNDER).view(int32)
    rounded.codes[token, column] = uint8(code & 255)
    if column % BLOCK == 0:
        rounded.scales[token, column // BLOCK] = largest * float32(1 / 127)


@inline
def put(out: Array, rounded: Rounded, token: int, column: int, value: float32) -> None:
    """Rounding a value while it is at hand saves a launch."""
    out[token, column] = value
    if rounded.wanted:
        round_to_int8(rounded, token, column, value)
