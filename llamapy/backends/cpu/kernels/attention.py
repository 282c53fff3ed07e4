"""Attention over the paged KV cache, in three instructions: `remember`, `attend` and `combine`.

A page holds, for each KV head, keys as (head_size, PAGE) and values as (PAGE, head_size). Both products
then have the matmul's form: a few queries, as a column, times a row from the page.

The context is cut into segments at fixed positions. Each gets a softmax of its own, and these partial
results are folded together in order. Whether one thread takes all of a token's segments or many threads
take one each, the arithmetic is the same.
"""

import math
from collections.abc import Callable
from typing import Any

from numba import float32

from ....kv_cache import PAGE
from ....quant import BLOCK
from ..abi import MOST_QUERIES, SEGMENT, Floats, Heads, Ints, Job, Rows, Span, Step
from .language import as_bytes, as_floats, as_halves, inline, prefetch, read, row
from .simd import (
    FLOAT_TILE_ROWS,
    TILE_LANES,
    Vector,
    exp,
    fma,
    load,
    max_lanes,
    maximum,
    minimum,
    store,
    sum_lanes,
    zeros,
)

FEW_QUERIES = min(4, FLOAT_TILE_ROWS)  # a smaller register tile, for a single token's heads
NO_SCORE = -3e38  # finite, so that the difference of two is not NaN

# A partial result is `padded_size` weighted values, then their largest score and their total weight.


@inline
def partial_result(partials: Rows, heads: Heads, index: int, head: int) -> Floats:
    return row(partials, index) + head * (heads.padded_size + 2)


@inline
def clear(result: Floats, size: int) -> None:
    for i in range(0, size, BLOCK):
        store(result + i, zeros(1, BLOCK))
    result[size], result[size + 1] = NO_SCORE, 0


@inline
def fold(result: Floats, later: Floats, size: int) -> None:
    """Add a later partial result. Weights are e^(score - largest), so both move to the common largest."""
    old_largest, new_largest = load(result + size, 1), load(later + size, 1)
    largest = maximum(old_largest, new_largest)
    old, new = exp(old_largest - largest), exp(new_largest - largest)
    for i in range(0, size, BLOCK):
        store(result + i, fma(load(later + i, BLOCK), new, load(result + i, BLOCK) * old))
    store(result + size, largest)
    store(result + size + 1, fma(load(later + size + 1, 1), new, load(result + size + 1, 1) * old))


@inline
def weigh(scores: Floats, visible: int, length: int, summary: Floats) -> None:
    """Turn the first `visible` scores into weights and the rest into zeros; note their largest and total."""
    for i in range(visible, length):
        scores[i] = -math.inf
    largest, total = zeros(1, PAGE) + NO_SCORE, zeros(1, PAGE)
    for i in range(0, length, PAGE):
        largest = maximum(largest, load(scores + i, PAGE))
    top = max_lanes(largest)
    for i in range(0, length, PAGE):
        weights = exp(load(scores + i, PAGE) - top)
        store(scores + i, weights)
        total = total + weights
    store(summary, top)
    store(summary + 1, sum_lanes(total))


@inline
def accumulate(
    total: Vector, a: Floats, a_stride: int, b: Any, b_stride: int, depth: int, queries: int, upcoming: Any
) -> Vector:
    """total + a @ b, for a (queries, depth) and b (depth, TILE_LANES). Fetches `upcoming`, the next b."""
    for i in range(depth):
        prefetch(upcoming + i * b_stride)
        total = fma(load(a + i, 1, queries, a_stride), load(b + i * b_stride, TILE_LANES), total)
    return total


def combine(job: Job, out: Rows, partials: Rows, heads: Heads, step: Step) -> None:
    """Fold each token's pieces, and divide by the total weight."""
    size, pieces = heads.padded_size, step.pieces[0]
    for token in range(job.first, job.last):
        store(row(out, token) + (out.stride - BLOCK), zeros(1, BLOCK))  # the padding
        for head in range(heads.kv_heads * heads.group):
            result = partial_result(partials, heads, token * pieces, head)
            for piece in range(1, min(pieces, step.positions[token] // SEGMENT + 1)):
                fold(result, partial_result(partials, heads, token * pieces + piece, head), size)
            scale = float32(1) / result[size + 1]
            for i in range(heads.size):
                row(out, token)[head * heads.size + i] = result[i] * scale


def attention_kernels(cache_dtype: str) -> list[Callable[..., Any]]:
    as_cached, limit = (as_halves, 65504.0) if cache_dtype == "f16" else (as_floats, math.inf)

    @inline
    def keys_of(pages: Ints, heads: Heads, kv_head: int, position: int) -> Any:
        """The keys of the page that holds a position. Its values follow them."""
        return as_cached(pages[position // PAGE]) + heads.offset + kv_head * heads.stride

    def remember(job: Job, k: Rows, v: Rows, heads: Heads, step: Step) -> None:
        """Write one span's keys and values, for the KV head `job.part`, into their pages."""
        span = read(Span, step.spans, job.first)
        for token in range(span.first, span.last):
            position = step.positions[token]
            keys, slot = keys_of(span.pages, heads, job.part, position), position % PAGE
            values = keys + heads.size * PAGE + slot * heads.padded_size
            key, value = row(k, token) + job.part * heads.size, row(v, token) + job.part * heads.size
            for i in range(heads.size):
                store(keys + i * PAGE + slot, minimum(maximum(load(key + i, 1), -limit), limit))
                store(values + i, minimum(maximum(load(value + i, 1), -limit), limit))

    @inline
    def attend_segment(
        results: Floats,
        scores: Floats,
        q: Floats,
        queries: int,
        visible: Floats,
        pages: Ints,
        heads: Heads,
        kv_head: int,
    ) -> None:
        """Partial results for a register tile of queries, each of which sees `visible[query]` positions."""
        size, length = heads.padded_size, 0
        for query in range(queries):
            length = max(length, int(visible[query]))
        for start in range(0, length, PAGE):
            keys = keys_of(pages, heads, kv_head, start)
            for lane in range(0, PAGE, TILE_LANES):
                upcoming = keys_of(pages, heads, kv_head, min(start + PAGE, length - 1))
                total = accumulate(
                    zeros(queries, TILE_LANES),
                    q,
                    size,
                    keys + lane,
                    PAGE,
                    heads.size,
                    queries,
                    upcoming + lane,
                )
                store(scores + start + lane, total, SEGMENT)
        for query in range(queries):
            summary = results + query * (size + BLOCK) + size
            weigh(scores + query * SEGMENT, int(visible[query]), (length + PAGE - 1) // PAGE * PAGE, summary)
        for lane in range(0, size, TILE_LANES):
            total = zeros(queries, TILE_LANES)
            for start in range(0, length, PAGE):
                values = keys_of(pages, heads, kv_head, start) + heads.size * PAGE + lane
                upcoming = (
                    keys_of(pages, heads, kv_head, min(start + PAGE, length - 1)) + heads.size * PAGE + lane
                )
                total = accumulate(
                    total, scores + start, SEGMENT, values, size, min(PAGE, length - start), queries, upcoming
                )
            store(results + lane, total, size + BLOCK)

    def attend(job: Job, partials: Rows, q: Rows, heads: Heads, step: Step) -> None:
        """One span against one KV head, which is read once for all the query heads that share it."""
        span, size, pieces = read(Span, step.spans, job.first), heads.padded_size, step.pieces[0]
        kv_head, piece = divmod(job.part, pieces)
        count = (span.last - span.first) * heads.group  # queries
        scores = job.scratch  # (MOST_QUERIES, SEGMENT)
        results = scores + MOST_QUERIES * SEGMENT  # (MOST_QUERIES, size + BLOCK)
        visible = results + MOST_QUERIES * (size + BLOCK)  # (MOST_QUERIES,)
        queries = visible + BLOCK  # (count + MOST_QUERIES, size)

        end = 0
        for query in range(count):
            token, head = span.first + query // heads.group, kv_head * heads.group + query % heads.group
            for i in range(heads.size):
                queries[query * size + i] = row(q, token)[head * heads.size + i] * heads.scale
            clear(partial_result(partials, heads, token * pieces + piece, head), size)
            end = max(end, step.positions[token] + 1)

        for start in range(piece * SEGMENT, end if pieces == 1 else min(end, (piece + 1) * SEGMENT), SEGMENT):
            pages, first = span.pages + start // PAGE, 0
            while first < count:
                tile = FLOAT_TILE_ROWS if count - first > FEW_QUERIES else FEW_QUERIES
                for i in range(tile):  # a query past the end sees nothing
                    seen = (
                        step.positions[span.first + (first + i) // heads.group] + 1
                        if first + i < count
                        else 0
                    )
                    visible[i] = min(max(seen - start, 0), SEGMENT)
                if tile == FEW_QUERIES:
                    attend_segment(
                        results, scores, queries + first * size, FEW_QUERIES, visible, pages, heads, kv_head
                    )
                else:
                    attend_segment(
                        results,
                        scores,
                        queries + first * size,
                        FLOAT_TILE_ROWS,
                        visible,
                        pages,
                        heads,
                        kv_head,
                    )
                for query in range(first, min(first + tile, count)):
                    token, head = (
                        span.first + query // heads.group,
                        kv_head * heads.group + query % heads.group,
                    )
                    if visible[query - first]:
                        result = partial_result(partials, heads, token * pieces + piece, head)
                        fold(result, results + (query - first) * (size + BLOCK), size)
                first += tile

    return [remember, attend, combine]
