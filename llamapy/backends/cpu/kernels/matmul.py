"""The matrix product, for every weight format. `quant/tiles.py` describes the layout.

A job multiplies one tile (32 weight rows) by some tokens. Its sums stay in registers, a lane for each
weight row and a vector row for each token, so a weight is loaded once for several tokens and an
activation once for many weights. `blocks.py` has the arithmetic.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ....quant.formats import BLOCK, GRID_FORMATS, Q4_0, Q8_0, Format
from ..abi import SCALES_SCRATCH, Bytes, Floats, Ints, Job, Rows, Tiles, activation_words
from .blocks import (
    SCALES_AHEAD,
    float_block,
    has_packed_scales,
    quantized_block,
    scale_reader,
    takes_narrowed,
)
from .fields import code_reader
from .language import as_bytes, as_floats, as_words, inline, prefetch, prefetch_to_l2, prefetch_to_write, row
from .simd import (
    FLOAT_TILE_ROWS,
    INTEGER_TILE_ROWS,
    LONG_JOB,
    TALL_TILE_ROWS,
    TILE_LANES,
    fetch_ahead,
    float_bits,
    load,
    store,
    zeros,
)
from .unpack import plain_form, unpacker


class Task(NamedTuple):
    """What stays the same while a job goes through its tokens."""

    out: Rows
    x: Rows
    addend: Rows
    column: int  # of `out`, for the tile's first row
    depth: int  # of the product, in steps of 32 columns
    scales: Floats  # room for those of one wide block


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
    block_at, parts, wide = block_of(format), format.columns // BLOCK, has_packed_scales(format)
    read_scales = scale_reader(format if wide else Q8_0)  # numba wants a function even where none is called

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
                # For one or two tokens, even an empty loop here costs several percent.
                for _ in range(pace if tokens > 2 else 0):
                    prefetch_to_l2(upcoming)
                    upcoming += 64
                block, part, x_part = block_at(tile, index), index % parts, row(x, token) + index * x_block
                if wide and tokens >= SCALES_AHEAD and part == 0:
                    read_scales(task.scales, block, first_row, lanes)
                total = multiply(total, block, task.scales, part, first_row, lanes, x_part, tokens, x.stride)
            column = task.column + first_row
            if addend.width:
                total = total + load(row(addend, token) + column, lanes, tokens, addend.stride)
            store(row(out, token) + column, total, out.stride)
        return tokens

    return product


def tallest_fitting(product: Callable[..., int], *heights: int) -> Callable[..., int]:
    """Takes the first of these register tiles for which there are enough tokens."""
    height, lanes, is_last = heights[0], TILE_LANES if heights[0] > 1 else BLOCK, len(heights) == 1
    shorter = product if is_last else tallest_fitting(product, *heights[1:])

    @inline
    def choose(task: Task, tile: Bytes, token: int, tokens: int, upcoming: Bytes, pace: int) -> int:
        if not is_last and tokens < height:
            return shorter(task, tile, token, tokens, upcoming, pace)
        return product(task, tile, token, height, lanes, upcoming, pace)

    return choose


def tile_unpacker(format: Format) -> Callable[..., None]:
    """For formats in which reading a weight costs about as much as using it."""
    _, scale, minimum, _ = unpacking = unpacker(format)
    codes = code_reader(unpacking)
    block_at, parts, runs = block_of(format), format.columns // BLOCK, BLOCK // format.run
    has_minimum, part_bytes = not format.zero_point, format.block.itemsize // parts

    @inline
    def unpack(plain: Floats, tile: Bytes, depth: int) -> None:
        for index in range(depth):
            block, part = block_at(tile, index), index % parts
            fetch_ahead(tile + index * part_bytes, part_bytes, False)
            held = float_bits(zeros(1, BLOCK))
            for i in range(8):
                four, held = codes(block, part * 8 + i, 0, BLOCK, held)
                store(as_words(plain) + i * BLOCK, four)
            for run in range(runs):
                store(plain + (8 + run) * BLOCK, scale(block, part * runs + run, 0, BLOCK))
                if has_minimum:
                    store(plain + (8 + runs + run) * BLOCK, minimum(block, part * runs + run, 0, BLOCK))
            plain += (8 + runs + runs * has_minimum) * BLOCK

    return unpack


def matmul_kernels(format: Format) -> list[Callable[..., Any]]:
    _, decode = (quantized_block if format.quantized else float_block)(format, False)
    several, many = (INTEGER_TILE_ROWS, TALL_TILE_ROWS) if format.quantized else (FLOAT_TILE_ROWS,) * 2
    block_at, block_bytes, parts = block_of(format), format.block.itemsize, format.columns // BLOCK
    unpacks = format.quantized and format not in (Q8_0, Q4_0)
    # The harder a format is to read, the fewer tokens it takes for unpacking it once to pay.
    long_job = min(LONG_JOB, 8 if format in GRID_FORMATS else 12 if format.run < BLOCK else LONG_JOB)
    unpack = tile_unpacker(format if unpacks else Q8_0)  # numba wants a function even where none is called
    heights = several, *range(min(several - 1, 5), 0, -1)
    streaming = tallest_fitting(tile_product(format, streams=True), *heights)
    cached = tile_product(plain_form(format) if unpacks else format, streams=False)

    def matmul(job: Job, out: Rows, x: Rows, weight: Tiles, addend: Rows) -> None:
        """out = x @ weight.T + addend, for the tile `job.part`. The addend may be empty, or one row."""
        task = Task(out, x, addend, job.part * BLOCK, weight.blocks * parts, job.scratch)
        tile_bytes, token = weight.blocks * block_bytes, job.first
        tile = ready = weight.data + job.part * tile_bytes
        long = job.last - job.first >= long_job
        if long and unpacks:
            ready = as_bytes(job.scratch + SCALES_SCRATCH)
            unpack(as_floats(ready), tile, task.depth)

        # Only the first pass over a tile would wait for memory. So the passes share out fetching the next.
        passes = -((job.first - job.last) // (many if long else several))
        upcoming, steps = tile + tile_bytes, task.depth * (BLOCK // TILE_LANES)
        lines = tile_bytes // 64 if passes > 1 else 0
        pace = -(-lines // max(steps * passes, 1))
        while token < job.last:
            now = pace * (lines > 0)
            if long and token + many <= job.last:
                token += cached(task, ready, token, many, TILE_LANES, upcoming, now)
            else:  # the passes that are left take equal shares, since a short one unpacks as much
                share = -((token - job.last) // max(passes, 1))
                token += streaming(task, tile, token, share, upcoming, now)
            upcoming, lines, passes = upcoming + 64 * steps * pace, lines - steps * pace, passes - 1

    def embed(job: Job, out: Rows, table: Tiles, tokens: Ints) -> None:
        for token in range(job.first, job.last):
            which_tile, which_row = divmod(tokens[token], BLOCK)
            tile = table.data + which_tile * table.blocks * block_bytes
            for index in range(table.blocks * parts):
                decode(row(out, token) + index * BLOCK, block_at(tile, index), index % parts, which_row)

    return [matmul, embed]
