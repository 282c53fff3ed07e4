"""Attention over the paged cache: `store_kv`, then `attend` in pieces, then `combine` those.

A page has as many slots as a warp has lanes. Its keys are (size, PAGE), so the lanes read them side by side,
a slot each. Its values are (PAGE, padded size), so there each lane takes a column.
"""

import math
from typing import NamedTuple

from numba import cuda
from numpy import float32

from ....kv_cache import PAGE
from ..primitives import inline, kernel
from .operators import COLUMNS, Step, turned
from .warps import WARP, ZERO, Array, Rounded, column_and_row, natural, put, warp_max

MAX_HEAD_SIZE = 256
_PARTS = MAX_HEAD_SIZE // WARP, PAGE
_NOTHING, _NAN = float32(-math.inf), float32(math.nan)


class Heads(NamedTuple):
    """One layer's attention."""

    pool: Array  # (pages, layers, KV heads, keys and values)
    layer: int
    size: int
    group: int  # query heads for each KV head
    window: int
    largest: float32  # that the pool can hold
    turns: bool  # whether RoPE is still to be applied to queries and keys
    rotations: Array


@kernel(COLUMNS)
def store_kv(k: Array, v: Array, heads: Heads, step: Step) -> None:
    column, token = column_and_row()
    head, place, slot = column // heads.size, column % heads.size, step.slots[token]
    if head < heads.pool.shape[2] and slot >= 0:
        page = heads.pool[_page_number(step, token, slot // PAGE), heads.layer, head]
        key, value = _in_head(k, heads, token, head, place), v[token, column]
        fits = abs(key) <= heads.largest and abs(value) <= heads.largest  # if not, NaN shows in the logits
        page[place * PAGE + slot % PAGE] = key if fits else _NAN
        row_length = len(page) // PAGE - heads.size
        page[heads.size * PAGE + slot % PAGE * row_length + place] = value if fits else ZERO


@kernel(MAX_HEAD_SIZE)
def attend(partials: Array, q: Array, heads: Heads, step: Step) -> None:
    """A block of threads has a query head of a token, and a piece: every so many of its pages.

    A thread has a column. `partials` is (tokens, pieces, heads, padded size + 2): the weighted values, the
    largest score, and the sum of the weights, which are relative to that score.
    """
    head, token, piece = natural(cuda.blockIdx.x), natural(cuda.blockIdx.y), natural(cuda.blockIdx.z)
    place = natural(cuda.threadIdx.x)
    warp, lane, size, row_length = place // WARP, place % WARP, natural(heads.size), natural(cuda.blockDim.x)
    first, last = _visible(heads, step, token)
    if first // PAGE + piece > last // PAGE:
        return
    query = cuda.shared.array(MAX_HEAD_SIZE, float32)
    parts = cuda.shared.array(_PARTS, float32)
    weights = cuda.shared.array(_PARTS, float32)
    query[place] = _in_head(q, heads, token, head, place) / math.sqrt(float32(size)) if place < size else ZERO
    cuda.syncthreads()

    weighted, largest, total, kv_head = ZERO, _NOTHING, ZERO, head // heads.group
    for index in range(first // PAGE + piece, last // PAGE + 1, cuda.gridDim.z):
        # Each warp multiplies 32 columns. Unused places hold anything, so they are loaded but not added.
        page, part = heads.pool[_page_number(step, token, index), heads.layer, kv_head], ZERO
        is_visible = first <= index * PAGE + lane <= last
        for offset in range(WARP):
            column = warp * WARP + natural(offset)
            key = float32(page[column * PAGE + lane])
            part += query[column] * (key if is_visible and column < size else ZERO)
        parts[warp, lane] = part
        cuda.syncthreads()

        score = ZERO
        for other in range(row_length // WARP):
            score += parts[natural(other), lane]
        score = score if is_visible else _NOTHING
        before, largest = largest, max(largest, warp_max(score))
        weights[warp, lane] = math.exp(score - largest)
        cuda.syncthreads()

        fade = float32(math.exp(before - largest))
        weighted, total = weighted * fade, total * fade
        for slot in range(PAGE):
            weight = weights[warp, natural(slot)]
            value = float32(page[size * PAGE + natural(slot) * row_length + place])
            weighted += weight * (value if weight > ZERO and place < size else ZERO)
            total += weight

    partial = partials[token, piece, head]
    partial[place] = weighted
    if place == 0:
        partial[row_length], partial[row_length + 1] = largest, total


@kernel(COLUMNS)
def combine(out: Array, rounded: Rounded, partials: Array, heads: Heads, step: Step) -> None:
    column, token = column_and_row()
    if column < out.shape[1]:
        head, place, row_length = column // heads.size, column % heads.size, partials.shape[3] - 2
        first, last = _visible(heads, step, token)
        pieces = min(partials.shape[1], last // PAGE + 1 - first // PAGE) if head < partials.shape[2] else 0
        weighted, largest, total = ZERO, _NOTHING, ZERO
        for piece in range(pieces):
            largest = max(largest, partials[token, piece, head, row_length])
        for piece in range(pieces):
            partial = partials[token, piece, head]
            fade = float32(math.exp(partial[row_length] - largest))
            weighted, total = weighted + partial[place] * fade, total + partial[row_length + 1] * fade
        put(out, rounded, token, column, weighted / total if pieces else ZERO)


@inline
def _visible(heads: Heads, step: Step, token: int) -> tuple[int, int]:
    """The first slot and the last. For an idle row they are 0 and -1."""
    last = step.slots[token]
    return max(last + 1 - heads.window, 0), last


@inline
def _page_number(step: Step, token: int, index: int) -> int:
    return step.pages[step.tables[token] + index]


@inline
def _in_head(x: Array, heads: Heads, token: int, head: int, place: int) -> float32:
    start = head * heads.size
    return turned(x, heads.rotations, token, start, place) if heads.turns else x[token, start + place]
