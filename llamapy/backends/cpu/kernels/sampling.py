"""From logits to a token. Sums round as run.c's do: in float32, from left to right."""

import math
from typing import NamedTuple

from numba import float32

from ....quant import BLOCK
from ..abi import DIGITS, NO_TOKEN, Draw, Floats, Ints, Job, Rows, Words
from .language import as_words, inline, read, round_up, row
from .simd import exp, float_bits, load, max_lanes, maximum, scalar, store, sum_lanes, zeros

LEAST = 1e-37  # a token less likely than this is ruled out
INFINITY_BITS = 0x7F800000  # those of a NaN, without its sign, are more


class Scratch(NamedTuple):
    probabilities: Floats  # (stride,)
    candidates: Words  # (stride + 1,)
    spare: Words  # (stride + 1,)
    digit_counts: Words  # (DIGITS,)
    block_tops: Floats  # (stride / 32,)


def sample(job: Job, tokens: Ints, logits: Rows, draws: Ints) -> None:
    draw, scratch = read(Draw, draws, job.first), carve(job.scratch, logits.stride)
    scores, count = row(logits, draw.row), round_up(draw.vocab_size, BLOCK)
    for token in range(draw.vocab_size, count):
        scores[token] = -math.inf
    largest = largest_of(scores, count)
    if not abs(largest) < math.inf:
        tokens[job.first] = NO_TOKEN
    elif draw.temperature < 1e-30 * max(abs(largest), 1):  # 0, or too near it to divide by
        tokens[job.first] = first_of(scores, largest)
    else:
        best = softmax(scratch, scores, count, largest, draw.temperature)
        if draw.top_k or 0 < draw.top_p < 1 or draw.min_p:
            tokens[job.first] = draw_from_likeliest(scratch, count, best, draw)
        else:
            tokens[job.first] = draw_from_all(scratch.probabilities, count, draw.coin)


@inline
def draw_from_likeliest(scratch: Scratch, count: int, best: float, draw: Draw) -> int:
    """Top-k, then top-p of what that leaves, then min-p."""
    probabilities, candidates, top_k, coin = scratch.probabilities, scratch.candidates, draw.top_k, draw.coin
    top_p = draw.top_p if 0 < draw.top_p < 1 else float32(2)  # rounding can take a sum above 1

    # Only the likeliest tokens need sorting: lower a cutoff until it lets enough through. All the tokens
    # below `floor` together cannot matter.
    floor = LEAST if top_k else min(max(LEAST, draw.min_p * best, (1 - top_p) / count), best)
    found, enough, cutoff = 0, False, 1.0 * best
    while not enough:
        cutoff = max(cutoff / 16, floor)
        found, mass = gather(candidates, probabilities, scratch.block_tops, count, float32(cutoff))
        enough = cutoff == floor or (found >= top_k if top_k else mass > top_p + 0.002)
    sort_likeliest_first(candidates, found, probabilities, scratch.spare, scratch.digit_counts)

    if top_k:
        found, mass = min(found, top_k), float32(0)
        for rank in range(found):
            mass += probabilities[candidates[rank]]
        top_p *= mass
    kept, nucleus = 0, float32(0)
    while kept < found and nucleus <= top_p and probabilities[candidates[kept]] >= draw.min_p * best:
        nucleus += probabilities[candidates[kept]]
        kept += 1
    rank, total = 0, probabilities[candidates[0]]
    while rank + 1 < kept and total <= coin * nucleus:
        rank += 1
        total += probabilities[candidates[rank]]
    return candidates[rank]


@inline
def largest_of(values: Floats, count: int) -> float:
    """NaN if any is."""
    largest, magnitudes = load(values, BLOCK), float_bits(zeros(1, BLOCK))
    for i in range(0, count, BLOCK):
        largest = maximum(largest, load(values + i, BLOCK))
        magnitudes = maximum(magnitudes, float_bits(load(values + i, BLOCK)) & 0x7FFFFFFF)
    return float32(math.nan) if scalar(max_lanes(magnitudes)) > INFINITY_BITS else scalar(max_lanes(largest))


@inline
def first_of(values: Floats, largest: float) -> int:
    token = 0
    while scalar(max_lanes(load(values + token, BLOCK))) < largest:
        token += BLOCK
    while values[token] < largest:
        token += 1
    return token


@inline
def softmax(scratch: Scratch, logits: Floats, count: int, largest: float, temperature: float) -> float:
    """Fills in the probabilities and each block's highest. Returns the very highest."""
    values, block_tops = scratch.probabilities, scratch.block_tops
    total = zeros(1, 1)
    for i in range(0, count, BLOCK):
        weights = exp(load(logits + i, BLOCK) / temperature - largest / temperature)
        store(values + i, weights)
        # Adding one by one, run.c loses what lies below the total's last bit: enough to move the nucleus.
        # Rounding each term at that bit loses the same, without a chain of 32 additions.
        total = total + sum_lanes(weights + total - total)
    best = float32(0)
    for i in range(0, count, BLOCK):
        probabilities = load(values + i, BLOCK) / total
        store(values + i, probabilities)
        block_tops[i // BLOCK] = scalar(max_lanes(probabilities))
        best = max(best, block_tops[i // BLOCK])
    return best


@inline
def draw_from_all(probabilities: Floats, count: int, coin: float) -> int:
    """The first token that takes the running sum above the coin."""
    total, last = float32(0), 0
    for token in range(count):
        total += probabilities[token]
        if total > coin:
            return token
        if probabilities[token]:
            last = token
    return last


@inline
def gather(
    candidates: Words, probabilities: Floats, block_tops: Floats, count: int, cutoff: float
) -> tuple[int, float]:
    """List the tokens that reach the cutoff. Returns how many they are, and how likely together."""
    found, mass = 0, float32(0)
    for i in range(0, count, BLOCK):
        if block_tops[i // BLOCK] >= cutoff:
            for token in range(i, i + BLOCK):
                candidates[found] = token
                found += probabilities[token] >= cutoff  # not an `if`, which the CPU could not predict
    for rank in range(found):
        mass += probabilities[candidates[rank]]
    return found, mass


@inline
def sort_likeliest_first(tokens: Words, count: int, probabilities: Floats, spare: Words, ends: Words) -> None:
    """A radix sort, a byte at a time: positive floats order as their bits do. Equals keep their order."""
    bits = as_words(probabilities)
    for shift in range(0, 32, 8):
        for digit in range(DIGITS):
            ends[digit] = 0
        for i in range(count):
            ends[(bits[tokens[i]] >> shift) % DIGITS] += 1
        for digit in range(DIGITS - 1, 0, -1):
            ends[digit - 1] += ends[digit]
        for i in range(count - 1, -1, -1):
            digit = (bits[tokens[i]] >> shift) % DIGITS
            ends[digit] -= 1
            spare[ends[digit]] = tokens[i]
        tokens, spare = spare, tokens


@inline
def carve(memory: Floats, stride: int) -> Scratch:
    size = stride + BLOCK
    words = as_words(memory)
    return Scratch(memory, words + size, words + 2 * size, words + 3 * size, memory + 3 * size + DIGITS)
