"""Matrix products. A few tokens are multiplied straight from the tiles. Many go through cuBLAS, between
`narrow` and `finish`."""

from functools import cache
from typing import Any, NamedTuple

from numba import cuda
from numpy import float32, int32

from ....quant.formats import BLOCK, Format
from ..primitives import dp4a, inline, kernel
from .operators import COLUMNS
from .warps import MAX_THREADS, MAX_WARPS, WARP, ZERO, Array, Rounded, block_max, column_and_row, natural
from .weights import CODES, Tiles, scale_reader, weight_reader


class Product(NamedTuple):
    out: Array
    tiles: Tiles
    addend: Array  # a tensor, or one row for all tokens


def max_warps(tokens: int) -> int:
    """In a block of `matmul`. More tokens take more registers."""
    return MAX_WARPS // (1 if tokens == 1 else 2)


@cache
def matmul(format: Format, tokens: int) -> Any:
    """A block of threads multiplies a tile by `tokens` tokens, and each lane has a row of it.

    One warp a tile would keep too few loads under way, so several take turns along the tile.
    """
    add_block = (_add_quantized if format.quantized else _add_floats)(format, tokens)
    shape = max_warps(tokens), tokens, WARP

    @kernel(max_warps(tokens) * WARP)
    def matmul(x: Array, rounded: Rounded, product: Product, second: Product, third: Product) -> None:
        """One launch serves up to three matrices that read the same input."""
        tile, first_token = natural(cuda.blockIdx.x), natural(cuda.blockIdx.y) * tokens
        if tile >= len(product.tiles.words):
            tile, product = tile - len(product.tiles.words), second
            if tile >= len(product.tiles.words):
                tile, product = tile - len(product.tiles.words), third
        row, warp, warps = natural(cuda.threadIdx.x), natural(cuda.threadIdx.y), cuda.blockDim.y

        sums = cuda.local.array(tokens, float32)
        for token in range(tokens):
            sums[token] = ZERO
        block = warp
        while block < x.shape[1] // BLOCK:  # a `range` with a step would start with a division
            add_block(sums, product.tiles, natural(tile), natural(block), row, x, rounded, first_token)
            block += warps

        parts = cuda.shared.array(shape, float32)
        for token in range(tokens):
            parts[warp, token, row] = sums[token]
        cuda.syncthreads()
        token = warp
        while token < tokens:
            total = _addend(product.addend, first_token + token, tile * BLOCK + row)
            for other in range(shape[0]):
                total += parts[other, natural(token), row] if other < warps else ZERO
            product.out[first_token + token, tile * BLOCK + row] = total
            token += warps

    return matmul


def _add_quantized(format: Format, tokens: int) -> Any:
    codes, scale = CODES[format], scale_reader(format)

    @inline
    def add_block(
        sums: Array, tiles: Tiles, tile: int, block: int, row: int, x: Array, rounded: Rounded, first: int
    ) -> None:
        for token in range(tokens):  # once this is unrolled, the weights are loaded once for all
            dot = int32(0)
            for word in range(BLOCK // 4):
                activations = rounded.words[first + token, block * (BLOCK // 4) + word]
                dot = dp4a(codes(tiles, tile, block, word, row), activations, dot)
            scales = scale(tiles, tile, block, row) * rounded.scales[first + token, block]
            sums[token] += float32(dot) * scales

    return add_block


def _add_floats(format: Format, tokens: int) -> Any:
    weight = weight_reader(format)

    @inline
    def add_block(
        sums: Array, tiles: Tiles, tile: int, block: int, row: int, x: Array, rounded: Rounded, first: int
    ) -> None:
        for column in range(BLOCK):
            value = weight(tiles, tile, block, natural(column), row)
            for token in range(tokens):
                sums[token] += value * x[natural(first + token), block * BLOCK + natural(column)]

    return add_block


@inline
def _addend(addend: Array, token: int, column: int) -> float32:
    return addend[min(token, len(addend) - 1), column]


@kernel(MAX_THREADS)
def narrow(out: Array, scales: Array, x: Array) -> None:
    """A block scales a token to fit float16, which some models' activations would overflow."""
    token, largest = natural(cuda.blockIdx.x), float32(1e-30)
    for column in range(cuda.threadIdx.x, x.shape[1], cuda.blockDim.x):
        largest = max(largest, abs(x[token, column]))
    scale = block_max(largest) * float32(2**-15)
    for column in range(cuda.threadIdx.x, x.shape[1], cuda.blockDim.x):
        out[token, column] = x[token, column] / scale
    if cuda.threadIdx.x == 0:
        scales[token] = scale


@kernel(COLUMNS)
def finish(out: Array, scales: Array, addend: Array) -> None:
    column, token = column_and_row()
    if column < out.shape[1]:
        out[token, column] = out[token, column] * scales[token] + _addend(addend, token, column)
