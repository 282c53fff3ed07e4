"""One KV head's part of a page, in each precision: how a token is stored there, and how it is multiplied.

Keys are (head_size, PAGE) and values (PAGE, head_size). Both products then have the matmul's form: a few
queries, as a column, times a row from the page. Where the CPU multiplies pairs of bf16, or fours of bytes,
so many of those rows are interleaved.

While it multiplies, a product fetches what comes `later`, from far enough ahead for memory to answer.
Floats are larger, so theirs also brings what comes `soon` into the nearest cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ....kv_cache import PAGE
from ....quant.formats import BLOCK, Q8_0
from ....quant.reference import MIN_CACHED
from ..abi import SEGMENT, Bytes, Floats, Heads, activation_words
from .blocks import quantized_block
from .language import as_bytes, as_floats, as_halves, as_words, inline, prefetch, prefetch_to_l2
from .quantize import largest_magnitude, quantize_block
from .simd import (
    DOT_TAKES_FULL_BYTES,
    FLOAT_TILE_ROWS,
    ROUNDER,
    TALL_TILE_ROWS,
    TILE_LANES,
    Vector,
    dot_bf16,
    dot_unsigned,
    float_bits,
    fma,
    load,
    max_lanes,
    maximum,
    narrow,
    store,
    to_float,
    where_less,
    zeros,
)


class Pages(NamedTuple):
    """A query's weights are PAGE floats, and the next query's come SEGMENT floats later."""

    tile_rows: int  # queries whose sums fit the registers
    write: Callable[..., None]  # (page, place, key, value, heads). The value follows the padded key
    round_query: Callable[..., None]  # (query, heads), in place
    scores: Callable[..., Vector]  # (queries, rows, page, lane, heads, soon, later): queries @ keys
    round_weights: Callable[..., None]  # (weights, page, heads), in place
    mix: Callable[..., Vector]  # (total, weights, rows, page, lane, slots, heads, soon, later)


def float_pages(precision: str) -> Pages:
    as_cached, per_line = (as_halves, 32) if precision == "f16" else (as_floats, 16)
    paired = precision == "bf16"  # then an element is two numbers, and a product takes half as many steps
    multiply_add = dot_bf16 if paired else fma

    @inline
    def write(page: Bytes, place: int, key: Floats, value: Floats, heads: Heads) -> None:
        size = heads.padded_size
        keys, values = as_cached(page), as_cached(page + heads.to_values) + (place >> paired) * size
        if paired:
            for i in range(0, 2 * size, BLOCK):  # sessions hold f16, which lacks a smaller number's bits
                both = load(key + i, BLOCK)
                store(key + i, where_less(maximum(both, -both), 2.0**-17, 0.0, both))
            narrow(key, key, 2 * size)
            for i in range(heads.size):
                as_halves(values)[2 * i + place % 2] = as_halves(key)[size + i]
        else:
            for i in range(0, size, BLOCK):
                store(values + i, load(value + i, BLOCK))
        for i in range(heads.size >> paired):
            store(keys + i * PAGE + place, load(key + i, 1))

    @inline
    def round_query(query: Floats, heads: Heads) -> None:
        if paired:
            narrow(query, query, heads.padded_size)

    @inline
    def scores(
        q: Floats, rows: int, page: Bytes, lane: int, heads: Heads, soon: Bytes, later: Bytes
    ) -> Vector:
        keys, ahead = as_cached(page) + lane, (as_cached(soon) + lane, as_cached(later) + lane)
        return accumulate(zeros(rows, TILE_LANES), rows, q, heads.padded_size, keys, PAGE, heads.size, ahead)

    @inline
    def round_weights(weights: Floats, page: Bytes, heads: Heads) -> None:
        if paired:
            narrow(weights, weights, PAGE)

    @inline
    def mix(
        total: Vector,
        a: Floats,
        rows: int,
        page: Bytes,
        lane: int,
        slots: int,
        heads: Heads,
        soon: Bytes,
        later: Bytes,
    ) -> Vector:
        values, ahead = (
            as_cached(page + heads.to_values) + lane,
            (as_cached(soon) + lane, as_cached(later) + lane),
        )
        return accumulate(total, rows, a, SEGMENT, values, heads.padded_size, slots, ahead)

    @inline
    def accumulate(
        total: Vector, rows: int, a: Floats, lda: int, b: Any, ldb: int, depth: int, ahead: Any
    ) -> Vector:
        """total + a @ b, for a (rows, depth) and b (depth, TILE_LANES), whose rows are lda and ldb apart."""
        soon, later = ahead
        for i in range((depth + paired) >> paired):
            for line in range(0, TILE_LANES, per_line):
                prefetch(soon + i * ldb + line)
                prefetch_to_l2(later + i * ldb + line)
            total = multiply_add(load(a + i, 1, rows, lda), load(b + i * ldb, TILE_LANES), total)
        return total

    return Pages(FLOAT_TILE_ROWS, write, round_query, scores, round_weights, mix)


def quantized_pages() -> Pages:
    """The keys are a tile of q8_0 weights, so the matmul's own step multiplies them. A value has one scale
    for the whole head, which goes into its softmax weight. Each scale is kept as the size of the code 127."""
    multiply, _ = quantized_block(Q8_0, streams=False)
    block_bytes, query_words, zero_point = Q8_0.block.itemsize, activation_words(BLOCK), Q8_0.zero_point
    top_code = 255.0 if DOT_TAKES_FULL_BYTES else 127.0  # of a weight

    @inline
    def stored_inverse(scale: Any, largest: Vector) -> Vector:
        """Stores a scale as a half, and gives what takes numbers to their codes."""
        store(scale, where_less(largest, MIN_CACHED, 0.0, largest))
        return where_less(largest, MIN_CACHED, 0.0, 127.0 / load(scale, 1))

    @inline
    def write(page: Bytes, place: int, key: Floats, value: Floats, heads: Heads) -> None:
        size, values, largest = heads.padded_size, page + heads.to_values, zeros(1, 1)
        for i in range(0, size, BLOCK):
            block, numbers = page + i // BLOCK * block_bytes, load(key + i, BLOCK)
            inverse = stored_inverse(as_halves(block + BLOCK * PAGE) + place, largest_magnitude(numbers))
            store(as_bytes(key), float_bits(fma(numbers, inverse, ROUNDER)) ^ zero_point)
            for word in range(8):
                as_words(block)[word * PAGE + place] = as_words(key)[word]
            largest = maximum(largest, largest_magnitude(load(value + i, BLOCK)))
        inverse = stored_inverse(as_halves(values + PAGE * size) + place, largest)
        shift, words = place % 4 * 8, as_words(values) + place // 4 * size
        for i in range(0, size, BLOCK):
            codes = float_bits(fma(load(value + i, BLOCK), inverse, ROUNDER)) & 255
            store(words + i, (load(words + i, BLOCK) & ~(255 << shift)) | (codes << shift))

    @inline
    def round_query(query: Floats, heads: Heads) -> None:
        for i in range(heads.padded_size // BLOCK):
            quantize_block(query + i * query_words, load(query + i * BLOCK, BLOCK) * (1 / 127), zero_point)

    @inline
    def scores(
        q: Floats, rows: int, page: Bytes, lane: int, heads: Heads, soon: Bytes, later: Bytes
    ) -> Vector:
        total = zeros(rows, TILE_LANES)
        for i in range(heads.padded_size // BLOCK):
            for line in range(0, block_bytes, 64):
                prefetch_to_l2(later + i * block_bytes + line)
            block, query = page + i * block_bytes, q + i * query_words
            unused = q  # only a wide block has scales to be read ahead
            total = multiply(total, block, unused, 0, lane, TILE_LANES, query, rows, heads.padded_size)
        return total

    @inline
    def round_weights(weights: Floats, page: Bytes, heads: Heads) -> None:
        """To eight words of codes, and their scale."""
        scales = as_halves(page + heads.to_values + PAGE * heads.padded_size)
        scaled = load(weights, PAGE) * load(scales, PAGE)
        largest = maximum(max_lanes(scaled), 1e-30)
        store(as_bytes(weights), float_bits(fma(scaled, top_code / largest, ROUNDER)))
        store(weights + 8, largest * (1 / top_code / 127))

    @inline
    def mix(
        total: Vector,
        a: Floats,
        rows: int,
        page: Bytes,
        lane: int,
        slots: int,
        heads: Heads,
        soon: Bytes,
        later: Bytes,
    ) -> Vector:
        sums = float_bits(zeros(rows, TILE_LANES))
        for i in range(PAGE // 4):
            place = 4 * (i * heads.padded_size + lane)
            for line in range(0, 4 * TILE_LANES, 64):
                prefetch_to_l2(later + place + line)
            values = load(as_words(page + heads.to_values + place), TILE_LANES)
            sums = dot_unsigned(load(as_words(a) + i, 1, rows, SEGMENT), values, sums)
        prefetch_to_l2(later + PAGE * heads.padded_size)  # the scales
        return fma(to_float(sums), load(a + 8, 1, rows, SEGMENT), total)

    return Pages(TALL_TILE_ROWS, write, round_query, scores, round_weights, mix)
