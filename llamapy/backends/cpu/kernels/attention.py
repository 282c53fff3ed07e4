"""Attention over the paged KV cache, in three instructions: `store_kv`, `attend` and `combine`.

A page holds, for each KV head, keys as (head_size, PAGE) and values as (PAGE, head_size). Both products
then have the matmul's form: a few queries, as a column, times a row from the page. In bf16, each two
of those rows are interleaved, as the CPU multiplies pairs.

The context is cut into segments at fixed slots. Each gets a softmax of its own, and these partial
results are folded together in order. Whether one thread takes all of a token's segments or many threads
take one each, the arithmetic is the same.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import float32

from ....kv_cache import PAGE
from ....quant.formats import BLOCK
from ..abi import MAX_CACHED, MAX_QUERIES, SEGMENT, Floats, Heads, Ints, Job, Rows, Span, Step, Words
from .exponential import exp, rough_exp
from .language import as_floats, as_halves, as_words, inline, prefetch, prefetch_to_l2, read, round_up, row
from .operators import clear_padding
from .simd import (
    FLOAT_TILE_ROWS,
    TILE_LANES,
    Vector,
    dot_bf16,
    fma,
    load,
    max_lanes,
    maximum,
    narrow,
    scalar,
    store,
    sum_lanes,
    where_less,
    zeros,
)

FEW_QUERIES = min(4, FLOAT_TILE_ROWS)  # a smaller register tile, for a single token's heads
NO_SCORE = -3e38  # finite, so that the difference of two is not NaN


class Scratch(NamedTuple):
    """A thread's working memory. A partial result is weighted values, their top score and total weight."""

    scores: Floats  # (MAX_QUERIES, SEGMENT)
    results: Floats  # (MAX_QUERIES, padded_size + BLOCK)
    oldest: Words  # (MAX_QUERIES,): the first of the segment's slots that each query may see
    visible: Words  # (MAX_QUERIES,): where those end, or 0 if there are none
    queries: Floats  # (the job's queries + MAX_QUERIES, padded_size)


class Segment(NamedTuple):
    """Where one KV head's keys and values are, from a multiple of SEGMENT on."""

    pages: Ints
    offset: int  # into each of them
    length: int  # slots, up to the end of the sequence


def attention_kernels(precision: str) -> list[Callable[..., Any]]:
    as_cached, per_line = (as_halves, 32) if precision == "f16" else (as_floats, 16)
    paired = precision == "bf16"  # then an element is two numbers, and a product takes half as many steps
    multiply_add, weight_of = (dot_bf16, rough_exp) if paired else (fma, exp)
    limit = float32(MAX_CACHED[precision])

    @inline
    def keys_of(segment: Segment, slot: int) -> Any:
        """The keys of the page that holds a slot, or else of the last page. Its values follow them."""
        return as_cached(segment.pages[min(slot, segment.length - 1) // PAGE]) + segment.offset

    def store_kv(job: Job, k: Rows, v: Rows, heads: Heads, step: Step) -> None:
        """Write one span's keys and values, for the KV head `job.part`, into their pages.

        A token with a number that the page cannot hold gets a key of NaN, which reaches the logits of
        just those tokens that see it. Its value is zero: other tokens multiply that by 0, and NaN would stay.
        """
        span, size = read(Span, step.spans, job.first), heads.padded_size
        key, value = job.scratch, job.scratch + size
        for token in range(span.first, span.last):
            slot = step.slots[token]
            keys, place = keys_of(segment_at(step, job.first, heads, job.part, 0), slot), slot % PAGE
            values = keys + (heads.size >> paired) * PAGE + (place >> paired) * size
            new_key, new_value = row(k, token) + job.part * heads.size, row(v, token) + job.part * heads.size
            fits = True
            for i in range(heads.size):
                key[i], value[i] = new_key[i], new_value[i]
                fits &= (abs(key[i]) <= limit) & (abs(value[i]) <= limit)
            if not fits:
                for i in range(heads.size):
                    key[i], value[i] = math.nan, 0
            if paired:
                for i in range(0, 2 * size, BLOCK):  # sessions hold f16, which lacks a smaller number's bits
                    both = load(key + i, BLOCK)
                    store(key + i, where_less(maximum(both, -both), 2.0**-17, 0.0, both))
                narrow(key, key, 2 * size)
                for i in range(heads.size):
                    as_halves(values)[2 * i + place % 2] = as_halves(key)[size + i]
            else:
                for i in range(heads.size):
                    store(values + i, load(value + i, 1))
            for i in range(heads.size >> paired):
                store(keys + i * PAGE + place, load(key + i, 1))

    def attend(job: Job, partials: Rows, q: Rows, heads: Heads, step: Step) -> None:
        """One span against one KV head, which is read once for all the query heads that share it."""
        span, size, pieces = read(Span, step.spans, job.first), heads.padded_size, step.pieces[0]
        kv_head, piece = divmod(job.part, pieces)
        scratch, count = carve(job.scratch, size), (span.last - span.first) * heads.group
        for query in range(count):
            token, head = token_and_head(span, heads, kv_head, query)
            for i in range(heads.size):
                scratch.queries[query * size + i] = row(q, token)[head * heads.size + i] * heads.scale
            if paired:
                narrow(scratch.queries + query * size, scratch.queries + query * size, size)
            clear(partial_result(partials, heads, token * pieces + piece, head), size)
        end = step.slots[span.last - 1] + 1
        if pieces > 1:
            end = min(end, (piece + 1) * SEGMENT)

        first_seen = max(step.slots[span.first] + 1 - heads.window, 0) // SEGMENT
        for start in range(max(piece, first_seen) * SEGMENT, end, SEGMENT):
            segment = segment_at(step, job.first, heads, kv_head, start)
            following = segment_after(step, job.first, heads, kv_head, start)
            for first in range(0, count, FLOAT_TILE_ROWS):
                queries = min(FLOAT_TILE_ROWS, count - first)
                for i in range(FLOAT_TILE_ROWS):  # a row of the register tile that has no query sees nothing
                    token, _ = token_and_head(span, heads, kv_head, first + i)
                    reach = step.slots[token] + 1 - start if i < queries else 0
                    oldest = max(reach - heads.window, 0)
                    scratch.oldest[i] = oldest
                    scratch.visible[i] = min(max(reach, 0), SEGMENT) if oldest < SEGMENT else 0
                if queries <= FEW_QUERIES:
                    attend_segment(scratch, first, FEW_QUERIES, heads, segment, following)
                else:
                    attend_segment(scratch, first, FLOAT_TILE_ROWS, heads, segment, following)
                for i in range(queries):
                    if scratch.visible[i]:
                        token, head = token_and_head(span, heads, kv_head, first + i)
                        result = partial_result(partials, heads, token * pieces + piece, head)
                        fold(result, scratch.results + i * (size + BLOCK), size)

    @inline
    def attend_segment(
        scratch: Scratch, first: int, queries: int, heads: Heads, segment: Segment, following: Segment
    ) -> None:
        """Partial results for one register tile of queries."""
        size, begin, length = heads.padded_size, SEGMENT, 0
        for i in range(queries):
            if scratch.visible[i]:  # the pages behind a sliding window may be gone
                begin, length = min(begin, scratch.oldest[i] // PAGE * PAGE), max(length, scratch.visible[i])

        q, to_values = scratch.queries + first * size, (heads.size >> paired) * PAGE
        for start in range(begin, length, PAGE):  # scores = q @ keys
            keys, later = keys_of(segment, start), keys_of(following, start - begin)
            if start + PAGE < length:
                soon = keys_of(segment, start + PAGE)
            else:  # after the last keys come the first values
                soon = keys_of(segment, begin) + to_values
            for lane in range(0, PAGE, TILE_LANES):
                total = zeros(queries, TILE_LANES)
                total = accumulate(
                    total, queries, q, size, keys + lane, PAGE, heads.size, soon + lane, later + lane
                )
                store(scratch.scores + start + lane, total, SEGMENT)

        for i in range(queries):
            summary = scratch.results + i * (size + BLOCK) + size
            scores = scratch.scores + i * SEGMENT
            for slot in range(min(scratch.oldest[i], length)):  # behind the sliding window
                scores[slot] = -math.inf
            weigh(scores, scratch.visible[i], round_up(length, PAGE), summary)

        for lane in range(0, size, TILE_LANES):  # results = weights @ values
            total = zeros(queries, TILE_LANES)
            for start in range(begin, length, PAGE):
                values = keys_of(segment, start) + to_values + lane
                soon = keys_of(segment, start + PAGE) + to_values + lane
                later = keys_of(following, start - begin) + to_values + lane
                weights, depth = scratch.scores + (start >> paired), min(PAGE, length - start)
                total = accumulate(total, queries, weights, SEGMENT, values, size, depth, soon, later)
            store(scratch.results + lane, total, size + BLOCK)

    @inline
    def accumulate(
        total: Vector, rows: int, a: Floats, lda: int, b: Any, ldb: int, depth: int, soon: Any, later: Any
    ) -> Vector:
        """total + a @ b, for a (rows, depth) and b (depth, TILE_LANES), whose rows are lda and ldb apart.

        Meanwhile it fetches the next b, and from far enough ahead for memory to answer, the next segment's.
        """
        for i in range((depth + paired) >> paired):
            for line in range(0, TILE_LANES, per_line):
                prefetch(soon + i * ldb + line)
                prefetch_to_l2(later + i * ldb + line)
            total = multiply_add(load(a + i, 1, rows, lda), load(b + i * ldb, TILE_LANES), total)
        return total

    @inline
    def weigh(scores: Floats, visible: int, length: int, summary: Floats) -> None:
        """The first `visible` scores become e^(score - top), the rest 0. Notes the top and the total."""
        for i in range(visible, length):
            scores[i] = -math.inf
        largest, total = zeros(1, PAGE) + NO_SCORE, zeros(1, PAGE)
        for i in range(0, length, PAGE):
            largest = maximum(largest, load(scores + i, PAGE))
        top = max_lanes(largest)
        for i in range(0, length, PAGE):
            weights = weight_of(load(scores + i, PAGE) - top)
            store(scores + i, weights)
            if paired:
                narrow(scores + i // 2, scores + i, PAGE)
            total = total + weights
        store(summary, top)
        store(summary + 1, sum_lanes(total))

    return [store_kv, attend, combine]


def combine(job: Job, out: Rows, partials: Rows, sinks: Rows, heads: Heads, step: Step) -> None:
    """Fold each token's pieces, and divide by the total weight."""
    size, pieces = heads.padded_size, step.pieces[0]
    for token in range(job.first, job.last):
        clear_padding(out, token)
        for head in range(heads.kv_heads * heads.group):
            result = partial_result(partials, heads, token * pieces, head)
            for piece in range(1, min(pieces, step.slots[token] // SEGMENT + 1)):
                fold(result, partial_result(partials, heads, token * pieces + piece, head), size)
            sink = scalar(exp(load(sinks.data + head, 1) - result[size])) if sinks.width else float32(0)
            scale = float32(1) / (result[size + 1] + sink)
            for i in range(heads.size):
                row(out, token)[head * heads.size + i] = result[i] * scale


@inline
def segment_at(step: Step, span_index: int, heads: Heads, kv_head: int, start: int) -> Segment:
    span = read(Span, step.spans, span_index)
    length = step.slots[span.last - 1] + 1 - start
    return Segment(span.pages + start // PAGE, heads.offset + kv_head * heads.stride, length)


@inline
def segment_after(step: Step, span_index: int, heads: Heads, kv_head: int, start: int) -> Segment:
    """What this thread most likely reads next: jobs go by segment, then by KV head, then by span."""
    if segment_at(step, span_index, heads, kv_head, start).length > SEGMENT:
        return segment_at(step, span_index, heads, kv_head, start + SEGMENT)
    if kv_head + 1 < heads.kv_heads:
        return segment_at(step, span_index, heads, kv_head + 1, 0)
    return segment_at(step, span_index + 1, heads, 0, 0)


@inline
def fold(result: Floats, later: Floats, size: int) -> None:
    """Add a later partial result. Weights are relative to the top score, so both move to the common top."""
    old_top, new_top = load(result + size, 1), load(later + size, 1)
    top = maximum(old_top, new_top)
    old, new = exp(old_top - top), exp(new_top - top)
    for i in range(0, size, BLOCK):
        store(result + i, fma(load(later + i, BLOCK), new, load(result + i, BLOCK) * old))
    store(result + size, top)
    store(result + size + 1, fma(load(later + size + 1, 1), new, load(result + size + 1, 1) * old))


@inline
def clear(result: Floats, size: int) -> None:
    for i in range(0, size, BLOCK):
        store(result + i, zeros(1, BLOCK))
    result[size], result[size + 1] = NO_SCORE, 0


@inline
def partial_result(partials: Rows, heads: Heads, index: int, head: int) -> Floats:
    return row(partials, index) + head * (heads.padded_size + 2)


@inline
def token_and_head(span: Span, heads: Heads, kv_head: int, query: int) -> tuple[int, int]:
    return span.first + query // heads.group, kv_head * heads.group + query % heads.group


@inline
def carve(memory: Floats, size: int) -> Scratch:
    results = memory + MAX_QUERIES * SEGMENT
    ranges = results + MAX_QUERIES * (size + BLOCK)
    return Scratch(memory, results, as_words(ranges), as_words(ranges) + MAX_QUERIES, ranges + BLOCK)
