"""Attention over the paged KV cache, in three instructions: `store_kv`, `attend` and `combine`.

`pages.py` has the products with one page, which are all that depends on the cache's precision.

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
from ..abi import MAX_CACHED, MAX_QUERIES, SEGMENT, Bytes, Floats, Heads, Ints, Job, Rows, Span, Step, Words
from .exponential import exp, rough_exp
from .language import as_bytes, as_words, inline, read, round_up, row
from .operators import clear_padding
from .pages import float_pages, quantized_pages
from .simd import TILE_LANES, fma, load, max_lanes, maximum, scalar, store, sum_lanes, zeros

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
    offset: int  # into each of them, in bytes
    length: int  # slots, up to the end of the sequence


def attention_kernels(precision: str) -> list[Callable[..., Any]]:
    pages = quantized_pages() if precision == "q8_0" else float_pages(precision)
    many, write, round_query, page_scores, round_weights, mix = pages
    few = min(4, many)  # a smaller register tile, for a single token's heads
    weight_of, limit = exp if precision in ("f32", "f16") else rough_exp, float32(MAX_CACHED[precision])

    def store_kv(job: Job, k: Rows, v: Rows, heads: Heads, step: Step) -> None:
        """Write one span's keys and values, for the KV head `job.part`, into their pages.

        A token with a number that the page cannot hold gets a key of NaN, which reaches the logits of
        just those tokens that see it. Its value is zero: other tokens multiply that by 0, and NaN would stay.
        """
        span, size = read(Span, step.spans, job.first), heads.padded_size
        key, value = job.scratch, job.scratch + size
        for token in range(span.first, span.last):
            new_key, new_value = row(k, token) + job.part * heads.size, row(v, token) + job.part * heads.size
            store(key + (size - BLOCK), zeros(2, BLOCK), size)  # the padding of both
            fits = True
            for i in range(heads.size):
                key[i], value[i] = new_key[i], new_value[i]
                fits &= (abs(key[i]) <= limit) & (abs(value[i]) <= limit)
            if not fits:
                for i in range(heads.size):
                    key[i], value[i] = math.nan, 0
            slot = step.slots[token]
            write(
                page_of(segment_at(step, job.first, heads, job.part, 0), slot), slot % PAGE, key, value, heads
            )

    def attend(job: Job, partials: Rows, q: Rows, heads: Heads, step: Step) -> None:
        """One span against one KV head, which is read once for all the query heads that share it."""
        span, size, pieces = read(Span, step.spans, job.first), heads.padded_size, step.pieces[0]
        kv_head, piece = divmod(job.part, pieces)
        scratch, count = carve(job.scratch, size), (span.last - span.first) * heads.group
        for query in range(count):
            token, head = token_and_head(span, heads, kv_head, query)
            store(scratch.queries + (query * size + size - BLOCK), zeros(1, BLOCK))
            for i in range(heads.size):
                scratch.queries[query * size + i] = row(q, token)[head * heads.size + i] * heads.scale
            round_query(scratch.queries + query * size, heads)
            clear(partial_result(partials, heads, token * pieces + piece, head), size)
        end = step.slots[span.last - 1] + 1
        if pieces > 1:
            end = min(end, (piece + 1) * SEGMENT)

        first_seen = max(step.slots[span.first] + 1 - heads.window, 0) // SEGMENT
        for start in range(max(piece, first_seen) * SEGMENT, end, SEGMENT):
            segment = segment_at(step, job.first, heads, kv_head, start)
            following = segment_after(step, job.first, heads, kv_head, start)
            for first in range(0, count, many):
                queries = min(many, count - first)
                for i in range(many):  # a row of the register tile that has no query sees nothing
                    token, _ = token_and_head(span, heads, kv_head, first + i)
                    reach = step.slots[token] + 1 - start if i < queries else 0
                    oldest = max(reach - heads.window, 0)
                    scratch.oldest[i] = oldest
                    scratch.visible[i] = min(max(reach, 0), SEGMENT) if oldest < SEGMENT else 0
                if queries <= few:
                    attend_segment(scratch, first, few, heads, segment, following)
                else:
                    attend_segment(scratch, first, many, heads, segment, following)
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

        q, to_values = scratch.queries + first * size, heads.to_values
        for start in range(begin, length, PAGE):  # scores = q @ keys
            page, later = page_of(segment, start), page_of(following, start - begin)
            # After the last keys come the first values.
            soon = (
                page_of(segment, start + PAGE)
                if start + PAGE < length
                else page_of(segment, begin) + to_values
            )
            for lane in range(0, PAGE, TILE_LANES):
                store(
                    scratch.scores + start + lane,
                    page_scores(q, queries, page, lane, heads, soon, later),
                    SEGMENT,
                )

        for i in range(queries):
            scores, end = scratch.scores + i * SEGMENT, round_up(length, PAGE)
            for slot in range(begin, min(scratch.oldest[i], length)):  # behind the sliding window
                scores[slot] = -math.inf
            for slot in range(max(scratch.visible[i], begin), end):
                scores[slot] = -math.inf
            weigh(scores, begin, end, scratch.results + i * (size + BLOCK) + size, heads, segment)

        for lane in range(0, size, TILE_LANES):  # results = weights @ values
            total = zeros(queries, TILE_LANES)
            for start in range(begin, length, PAGE):
                page, slots = page_of(segment, start), min(PAGE, length - start)
                soon = page_of(segment, start + PAGE) + to_values
                later = page_of(following, start - begin) + to_values
                total = mix(total, scratch.scores + start, queries, page, lane, slots, heads, soon, later)
            store(scratch.results + lane, total, size + BLOCK)

    @inline
    def weigh(scores: Floats, begin: int, end: int, summary: Floats, heads: Heads, segment: Segment) -> None:
        """Scores become e^(score - top). Notes the top and the total."""
        largest, total = zeros(1, PAGE) + NO_SCORE, zeros(1, PAGE)
        for i in range(begin, end, PAGE):
            largest = maximum(largest, load(scores + i, PAGE))
        top = max_lanes(largest)
        for i in range(begin, end, PAGE):
            weights = weight_of(load(scores + i, PAGE) - top)
            store(scores + i, weights)
            round_weights(scores + i, page_of(segment, i), heads)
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
def page_of(segment: Segment, slot: int) -> Bytes:
    """The KV head's part of the page that holds a slot, or else of the last page."""
    return as_bytes(segment.pages[min(slot, segment.length - 1) // PAGE]) + segment.offset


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
