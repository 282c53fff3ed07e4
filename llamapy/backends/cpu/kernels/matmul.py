"""The matrix product, for every weight format. `quant.py` describes the layout.

A job multiplies one tile (32 weight rows) by some tokens. Its sums stay in registers, a lane for each
weight row and a vector row for each token, so a weight is loaded once for several tokens and an
activation once for many weights.
"""

from collections.abc import Callable
from typing import Any

from ....quant import BLOCK, Format
from ..abi import (
    ACTIVATION_SCALE,
    ACTIVATION_WORDS,
    ACTIVATION_ZERO_TERM,
    Bytes,
    Floats,
    Job,
    Rows,
    Step,
    Tiles,
)
from .language import as_floats, as_halves, as_words, inline, prefetch, prefetch_to_write, row
from .simd import (
    DOT_TAKES_FULL_BYTES,
    FLOAT_TILE_ROWS,
    INTEGER_TILE_ROWS,
    TILE_LANES,
    Vector,
    dot_signed,
    dot_unsigned,
    fetch_ahead,
    float_bits,
    fma,
    from_bits,
    load,
    store,
    to_float,
    zeros,
)

# Unpacking: all that differs between formats. Each gives two vectors for `lanes` rows of a block.
# Float formats give columns 2i and 2i + 1. Quantised ones give four codes in each lane: those of the
# columns from 4i on, and of the columns from 16 + 4i on.


@inline
def unpack_f32(block: Bytes, i: int, first_row: int, lanes: int) -> tuple[Vector, Vector]:
    columns = as_floats(block) + 2 * i * BLOCK + first_row
    return load(columns, lanes), load(columns + BLOCK, lanes)


@inline
def unpack_f16(block: Bytes, i: int, first_row: int, lanes: int) -> tuple[Vector, Vector]:
    columns = as_halves(block) + 2 * i * BLOCK + first_row
    return load(columns, lanes), load(columns + BLOCK, lanes)


@inline
def unpack_bf16(block: Bytes, i: int, first_row: int, lanes: int) -> tuple[Vector, Vector]:
    pairs = load(as_words(block) + i * BLOCK + first_row, lanes)
    return from_bits(pairs << 16), from_bits(pairs & 0xFFFF0000)  # a bf16 is the top half of a float


@inline
def unpack_q8_0(block: Bytes, i: int, first_row: int, lanes: int) -> tuple[Vector, Vector]:
    codes = as_words(block) + i * BLOCK + first_row
    return load(codes, lanes), load(codes + 4 * BLOCK, lanes)


@inline
def unpack_q4_0(block: Bytes, i: int, first_row: int, lanes: int) -> tuple[Vector, Vector]:
    nibbles = load(as_words(block) + i * BLOCK + first_row, lanes)
    return nibbles & 0x0F0F0F0F, (nibbles >> 4) & 0x0F0F0F0F


UNPACK = {"f32": unpack_f32, "f16": unpack_f16, "bf16": unpack_bf16, "q8_0": unpack_q8_0, "q4_0": unpack_q4_0}


def float_block(format: Format) -> tuple[Callable[..., Vector], Callable[..., None]]:
    """How to multiply by a block of floats, and how to read one of its rows."""
    unpack, step_bytes = UNPACK[format.name], format.block.itemsize // (BLOCK // 2)

    @inline
    def multiply(
        total: Vector, block: Bytes, first_row: int, lanes: int, x: Floats, tokens: int, stride: int
    ) -> Vector:
        for i in range(BLOCK // 2):
            fetch_ahead(block + i * step_bytes, step_bytes, tokens == 1)
            even, odd = unpack(block, i, first_row, lanes)  # (1, lanes)
            total = fma(even, load(x + 2 * i, 1, tokens, stride), total)  # times (tokens, 1)
            total = fma(odd, load(x + 2 * i + 1, 1, tokens, stride), total)
        return total

    @inline
    def decode(out: Floats, block: Bytes, which_row: int) -> None:
        for i in range(BLOCK // 2):
            even, odd = unpack(block, i, which_row, 1)
            store(out + 2 * i, even)
            store(out + 2 * i + 1, odd)

    return multiply, decode


def quantized_block(format: Format) -> tuple[Callable[..., Vector], Callable[..., None]]:
    """The same for codes. The activations are int8 too, so a block's dot product is exact in integers:

    sum(weight * x) = weight scale * x scale * (sum(code * x code) - zero_point * sum(x code))
    """
    unpack, zero_point, scales_at = UNPACK[format.name], format.zero_point, BLOCK * BLOCK * format.bits // 8
    step_bytes = scales_at // 4
    # Where the CPU cannot multiply whole unsigned bytes, flipping the top bit takes off the zero point.
    signed = format.bits == 8 and not DOT_TAKES_FULL_BYTES
    dot, flip, zero_point_mask = (dot_signed, 0x80808080, 0) if signed else (dot_unsigned, 0, -1)

    @inline
    def multiply(
        total: Vector, block: Bytes, first_row: int, lanes: int, x: Floats, tokens: int, stride: int
    ) -> Vector:
        x_codes, x_scales = as_words(x), load(x + ACTIVATION_SCALE, 1, tokens, stride)
        zero_terms = load(x_codes + ACTIVATION_ZERO_TERM, 1, tokens, stride) & zero_point_mask
        sums = float_bits(zeros(tokens, lanes)) + zero_terms  # (tokens, lanes), int32
        for i in range(4):
            fetch_ahead(block + i * step_bytes, step_bytes, tokens == 1)
            low, high = unpack(block, i, first_row, lanes)  # (1, lanes)
            sums = dot(low ^ flip, load(x_codes + i, 1, tokens, stride), sums)  # times (tokens, 1)
            sums = dot(high ^ flip, load(x_codes + 4 + i, 1, tokens, stride), sums)
        fetch_ahead(block + scales_at, 2 * BLOCK, tokens == 1)
        scales = load(as_halves(block + scales_at) + first_row, lanes)
        return fma(to_float(sums), scales * x_scales, total)

    @inline
    def decode(out: Floats, block: Bytes, which_row: int) -> None:
        scale = load(as_halves(block + scales_at) + which_row, 1)
        for column in range(BLOCK // 2):
            low, high = unpack(block, column // 4, which_row, 1)
            shift = column % 4 * 8
            store(out + column, (to_float((low >> shift) & 255) - zero_point) * scale)
            store(out + 16 + column, (to_float((high >> shift) & 255) - zero_point) * scale)

    return multiply, decode


def matmul_kernels(format: Format) -> list[Callable[..., Any]]:
    multiply, decode = quantized_block(format) if format.quantized else float_block(format)
    x_block, many = (ACTIVATION_WORDS, INTEGER_TILE_ROWS) if format.quantized else (BLOCK, FLOAT_TILE_ROWS)
    block_bytes = format.block.itemsize

    @inline
    def product(
        out: Rows, x: Rows, weight: Tiles, addend: Rows, tile: int, token: int, tokens: int, lanes: int
    ) -> None:
        """One tile by `tokens` tokens. That and `lanes` are constants, so the sums fit the registers."""
        for first_row in range(0, BLOCK, lanes):
            total = zeros(tokens, lanes)
            for index in range(weight.blocks):
                block = weight.data + (tile * weight.blocks + index) * block_bytes
                activations = row(x, token) + index * x_block
                total = multiply(total, block, first_row, lanes, activations, tokens, x.stride)
            column = tile * BLOCK + first_row
            if addend.width:
                total = total + load(row(addend, token) + column, lanes, tokens, addend.stride)
            store(row(out, token) + column, total, out.stride)

    def matmul(job: Job, out: Rows, x: Rows, weight: Tiles, addend: Rows) -> None:
        """out = x @ weight.T + addend, for the tile `job.part`. The addend may be empty."""
        token = job.first
        while token + many <= job.last:
            product(out, x, weight, addend, job.part, token, many, TILE_LANES)
            token += many
        while token < job.last:
            for column in range(job.part * BLOCK, (job.part + 1) * BLOCK, 16):  # another core may hold these
                prefetch_to_write(row(out, token) + column)
                prefetch(row(addend if addend.width else out, token) + column)
            product(out, x, weight, addend, job.part, token, 1, BLOCK)
            token += 1

    def embed(job: Job, out: Rows, table: Tiles, step: Step) -> None:
        for token in range(job.first, job.last):
            tile, which_row = divmod(step.tokens[token], BLOCK)
            for index in range(table.blocks):
                block = table.data + (tile * table.blocks + index) * block_bytes
                decode(row(out, token) + index * BLOCK, block, which_row)

    return [matmul, embed]
