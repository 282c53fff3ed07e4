"""The matrix product, for every weight format. `quant.py` describes the layout.

A job multiplies one tile (32 weight rows) by some tokens. Its sums stay in registers, a lane for each
weight row and a vector row for each token, so a weight is loaded once for several tokens and an
activation once for many weights.

The product advances by 32 columns: one block, or one `part` of the K formats' wider blocks. A `run` is the
columns under one scale, which are a whole part in every format but q6_k.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ....quant import BF16, BLOCK, Q4_0, Q8_0, Format
from ..abi import ACTIVATION_SCALE, ACTIVATION_TERMS, Bytes, Floats, Job, Rows, Step, Tiles, activation_words
from .language import as_bytes, as_words, inline, prefetch, prefetch_to_l2, prefetch_to_write, row
from .simd import (
    DOT_ADDS_PAIRS_FIRST,
    DOT_TAKES_FULL_BYTES,
    FLOAT_TILE_ROWS,
    INTEGER_TILE_ROWS,
    MULTIPLIES_BF16,
    TALL_TILE_ROWS,
    TILE_LANES,
    Vector,
    add_pairs,
    dot_bf16,
    dot_pairs,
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
from .unpack import FLOATS, plain_form, unpacker, words

LONG_JOB = 24  # tokens. From here on, arithmetic is the limit and memory is not


class Task(NamedTuple):
    """What stays the same while a job goes through its tokens."""

    out: Rows
    x: Rows
    addend: Rows
    column: int  # of `out`, for the tile's first row
    depth: int  # of the product, in steps of 32 columns


def takes_narrowed(format: Format) -> bool:
    """Whether the activations come as bf16, like the weights."""
    return format is BF16 and MULTIPLIES_BF16


def float_block(format: Format, streams: bool) -> tuple[Callable[..., Vector], Callable[..., None]]:
    """How to multiply by a block of floats, and how to read one of its rows."""
    unpack, step_bytes = FLOATS[format.name], format.block.itemsize // (BLOCK // 2)
    narrowed = takes_narrowed(format)

    @inline
    def multiply(
        total: Vector,
        block: Bytes,
        part: int,
        first_row: int,
        lanes: int,
        x: Floats,
        tokens: int,
        stride: int,
    ) -> Vector:
        for i in range(BLOCK // 2):
            fetch_ahead(block + i * step_bytes, step_bytes * streams, tokens == 1)
            if narrowed:
                pairs = from_bits(words(block, i, first_row, lanes))
                total = dot_bf16(pairs, load(x + i, 1, tokens, stride), total)
            else:
                even, odd = unpack(block, i, first_row, lanes)  # (1, lanes)
                total = fma(even, load(x + 2 * i, 1, tokens, stride), total)  # times (tokens, 1)
                total = fma(odd, load(x + 2 * i + 1, 1, tokens, stride), total)
        return total

    @inline
    def decode(out: Floats, block: Bytes, part: int, which_row: int) -> None:
        for i in range(BLOCK // 2):
            even, odd = unpack(block, i, which_row, 1)
            store(out + 2 * i, even)
            store(out + 2 * i + 1, odd)

    return multiply, decode


def quantized_block(format: Format, streams: bool) -> tuple[Callable[..., Vector], Callable[..., None]]:
    """The same for codes. The activations are int8 too, so a run's dot product is exact in integers:

    sum(weight * x) = scale * x scale * (sum(code * x code) - zero_point * sum(x code)) + minimum * sum(x)

    A format has a zero point or minimums, and the activations bring along the term for the one it has.
    """
    codes, scale, minimum = unpacker(format)
    zero_point, runs, words_per_run = format.zero_point, BLOCK // format.run, format.run // 4
    # Where the CPU cannot multiply whole unsigned bytes, flipping the top bit takes off the zero point.
    signed = format.bits == 8 and not DOT_TAKES_FULL_BYTES
    dot, flip = (dot_signed, 0x80808080) if signed else (dot_unsigned, 0)
    # How many products' pairs fit 16 bits. Each is two codes times activations of up to 127.
    burst = min(128 >> format.bits, words_per_run) if DOT_ADDS_PAIRS_FIRST else 0
    zero_term_mask = -1 if zero_point and not signed else 0
    # The fetching keeps pace with the columns. A wide block is read out of order, so it must arrive whole.
    part_bytes = format.block.itemsize * BLOCK // format.columns if streams else 0
    step_bytes, lead = part_bytes // 8 // 64 * 64, format.block.itemsize - part_bytes

    @inline
    def multiply(
        total: Vector,
        block: Bytes,
        part: int,
        first_row: int,
        lanes: int,
        x: Floats,
        tokens: int,
        stride: int,
    ) -> Vector:
        fetching, x_scales = block + lead + part * part_bytes, load(x + ACTIVATION_SCALE, 1, tokens, stride)
        for run in range(runs):
            zero_terms = load(as_words(x) + ACTIVATION_TERMS + run, 1, tokens, stride) & zero_term_mask
            sums = float_bits(zeros(tokens, lanes)) + zero_terms  # (tokens, lanes), int32
            pairs = float_bits(zeros(tokens, lanes))
            for i in range(run * words_per_run, (run + 1) * words_per_run):
                fetch_ahead(fetching + i * step_bytes, step_bytes, tokens == 1)
                four = codes(block, part * 8 + i, first_row, lanes) ^ flip  # (1, lanes)
                x_four = load(as_words(x) + i, 1, tokens, stride)  # (tokens, 1)
                if burst:
                    pairs = dot_pairs(four, x_four, pairs)
                    if i % burst == burst - 1:
                        sums, pairs = add_pairs(pairs, sums), pairs & 0
                else:
                    sums = dot(four, x_four, sums)
            scales = scale(block, part * runs + run, first_row, lanes)
            total = fma(to_float(sums), scales * x_scales, total)
        fetch_ahead(fetching + 8 * step_bytes, part_bytes - 8 * step_bytes, tokens == 1)
        if zero_point:
            return total
        x_sums = load(x + ACTIVATION_TERMS, 1, tokens, stride)
        return fma(minimum(block, part, first_row, lanes), x_sums, total)

    @inline
    def decode(out: Floats, block: Bytes, part: int, which_row: int) -> None:
        for i in range(8):
            four, run = codes(block, part * 8 + i, which_row, 1), part * runs + i // words_per_run
            for byte in range(4):
                code = (four >> (8 * byte)) & 255
                weight = (to_float(code) - zero_point) * scale(block, run, which_row, 1)
                if not zero_point:
                    weight = weight + minimum(block, run, which_row, 1)
                store(out + 4 * i + byte, weight)

    return multiply, decode


def block_of(format: Format) -> Callable[..., Bytes]:
    block_bytes, parts = format.block.itemsize, format.columns // BLOCK

    @inline
    def block_at(tile: Bytes, index: int) -> Bytes:
        """The block that holds the 32 columns with that index."""
        return tile + index // parts * block_bytes

    return block_at


def tile_product(format: Format, streams: bool) -> Callable[..., int]:
    """One that `streams` expects its tile in memory, and fetches ahead. The other expects it in a cache."""
    multiply, _ = (quantized_block if format.quantized else float_block)(format, streams)
    x_block = activation_words(format.run) if format.quantized else BLOCK >> takes_narrowed(format)
    block_at, parts = block_of(format), format.columns // BLOCK

    @inline
    def product(
        task: Task, tile: Bytes, token: int, tokens: int, lanes: int, upcoming: Bytes, pace: int
    ) -> int:
        """One tile by `tokens` tokens, which it returns. That and `lanes` are constants, to fit registers.

        With each 32 columns, it fetches `pace` more cache lines from `upcoming` on.
        """
        out, x, addend = task.out, task.x, task.addend
        for i in range(tokens):
            for column in range(task.column, task.column + BLOCK, 16):  # another core may hold these
                prefetch_to_write(row(out, token + i) + column)
                prefetch(row(addend if addend.width else out, token + i) + column)
        for first_row in range(0, BLOCK, lanes):
            total = zeros(tokens, lanes)
            for index in range(task.depth):
                for _ in range(pace):
                    prefetch_to_l2(upcoming)
                    upcoming += 64
                block, activations = block_at(tile, index), row(x, token) + index * x_block
                total = multiply(total, block, index % parts, first_row, lanes, activations, tokens, x.stride)
            column = task.column + first_row
            if addend.width:
                total = total + load(row(addend, token) + column, lanes, tokens, addend.stride)
            store(row(out, token) + column, total, out.stride)
        return tokens

    return product


def tile_unpacker(format: Format) -> Callable[..., None]:
    """For formats in which reading a weight costs about as much as using it."""
    codes, scale, minimum = unpacker(format)
    block_at, parts, runs = block_of(format), format.columns // BLOCK, BLOCK // format.run
    has_minimum, part_bytes = not format.zero_point, format.block.itemsize // parts

    @inline
    def unpack(plain: Floats, tile: Bytes, depth: int) -> None:
        for index in range(depth):
            block, part = block_at(tile, index), index % parts
            fetch_ahead(tile + index * part_bytes, part_bytes, False)
            for i in range(8):
                store(as_words(plain) + i * BLOCK, codes(block, part * 8 + i, 0, BLOCK))
            for run in range(runs):
                store(plain + (8 + run) * BLOCK, scale(block, part * runs + run, 0, BLOCK))
            if has_minimum:
                store(plain + 9 * BLOCK, minimum(block, part, 0, BLOCK))
            plain += (8 + runs + has_minimum) * BLOCK

    return unpack


def matmul_kernels(format: Format) -> list[Callable[..., Any]]:
    _, decode = (quantized_block if format.quantized else float_block)(format, False)
    several, many = (INTEGER_TILE_ROWS, TALL_TILE_ROWS) if format.quantized else (FLOAT_TILE_ROWS,) * 2
    block_at, block_bytes, parts = block_of(format), format.block.itemsize, format.columns // BLOCK
    unpacks = format.quantized and format not in (Q8_0, Q4_0)
    unpack = tile_unpacker(format if unpacks else Q8_0)
    streaming, cached = (
        tile_product(format, True),
        tile_product(plain_form(format) if unpacks else format, False),
    )

    def matmul(job: Job, out: Rows, x: Rows, weight: Tiles, addend: Rows) -> None:
        """out = x @ weight.T + addend, for the tile `job.part`. The addend may be empty, or one row."""
        task = Task(out, x, addend, job.part * BLOCK, weight.blocks * parts)
        tile_bytes, token = weight.blocks * block_bytes, job.first
        tile = ready = weight.data + job.part * tile_bytes
        long = (unpacks or many > several) and job.last - job.first >= LONG_JOB
        if long and unpacks:
            ready = as_bytes(job.scratch)
            unpack(job.scratch, tile, task.depth)

        # Only the first pass over a tile would wait for memory. So the passes share out fetching the next.
        passes = (job.last - job.first) // (many if long else several)
        upcoming, steps = tile + tile_bytes, task.depth * (BLOCK // TILE_LANES)
        lines = tile_bytes // 64 if passes > 1 else 0
        pace = -(-lines // max(steps * passes, 1))
        while token + several <= job.last:
            if long and token + many <= job.last:
                token += cached(task, ready, token, many, TILE_LANES, upcoming, pace * (lines > 0))
            else:
                token += streaming(task, tile, token, several, TILE_LANES, upcoming, pace * (lines > 0))
            upcoming, lines = upcoming + 64 * steps * pace, lines - steps * pace
        while token + 2 <= job.last:
            token += streaming(task, tile, token, 2, TILE_LANES, upcoming, 0)
        if token < job.last:
            streaming(task, tile, token, 1, BLOCK, upcoming, 0)

    def embed(job: Job, out: Rows, table: Tiles, step: Step) -> None:
        for token in range(job.first, job.last):
            which_tile, which_row = divmod(step.tokens[token], BLOCK)
            tile = table.data + which_tile * table.blocks * block_bytes
            for index in range(table.blocks * parts):
                decode(row(out, token) + index * BLOCK, block_at(tile, index), index % parts, which_row)

    return [matmul, embed]
