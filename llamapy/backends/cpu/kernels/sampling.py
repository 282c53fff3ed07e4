"""From logits to a token. Sums round as run.c's do: in float32, from left to right."""

import math
from typing import NamedTuple

from numba import float32

from ....quant.formats import BLOCK
from ....sampling.draw import NO_TOKEN, Draw
from ..abi import DIGITS, Floats, Ints, Job, Rows, Words
from .exponential import exp
from .language import as_floats, as_words, inline, read, round_up, row
from .simd import float_bits, load, max_lanes, maximum, scalar, store, sum_lanes, zeros

MIN_PROBABILITY = 1e-37  # a token less likely than this is ruled out
ALL = float32(2)  # a probability that no sum passes, however it rounds
GROUP_SHIFT = 20  # leaves a float's exponent and three bits more
INFINITY_BITS = 0x7F800000  # those of a NaN, without its sign, are more


class Scratch(NamedTuple):
    probabilities: Floats  # (stride,)
    candidates: Words  # (stride,)
    spare: Words  # (stride + 1,)
    group_starts: Words  # (DIGITS + 1,): where each group of candidates starts
    digit_starts: Words  # (DIGITS + 1,): the same, while sorting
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
    top_p, least = draw.top_p if 0 < draw.top_p < 1 else ALL, draw.min_p * best

    # Only the likeliest tokens matter: lower a cutoff until it lets enough through. All the tokens below
    # `floor` together cannot matter.
    floor = MIN_PROBABILITY if draw.top_k else min(max(MIN_PROBABILITY, least, (1 - top_p) / count), best)
    kept, mass, enough, cutoff = 0, float32(0), False, 1.0 * best
    while not enough:
        cutoff = max(cutoff / 128, floor)
        found = gather(scratch, count, best, float32(cutoff))
        kept, mass = likeliest(scratch, min(found, draw.top_k or found), ALL if draw.top_k else top_p)
        enough = cutoff == floor or (kept == draw.top_k if draw.top_k else mass > top_p)

    if draw.top_k:
        above = 0
        for rank in range(kept):
            above += scratch.probabilities[scratch.candidates[rank]] >= least
        kept, mass = likeliest(scratch, above, top_p * mass)
    rank, _ = likeliest(scratch, kept, draw.coin * mass)
    return scratch.candidates[rank - 1]


@inline
def likeliest(scratch: Scratch, most: int, limit: float) -> tuple[int, float]:
    """How many of the likeliest candidates it takes to pass a probability, up to `most`, and their sum.

    The groups are in order. Only the one in which the answer lies needs sorting.
    """
    probabilities, candidates, taken, total = scratch.probabilities, scratch.candidates, 0, float32(0)
    for group in range(DIGITS):
        end, after = scratch.group_starts[group + 1], total
        for rank in range(taken, end):
            after += probabilities[candidates[rank]]
        if after > limit or end >= most:
            sort(scratch, candidates + taken, end - taken)
            while taken < min(end, most) and total <= limit:
                total += probabilities[candidates[taken]]
                taken += 1
            if total > limit or taken == most:  # in this order, the sum may have rounded down
                break
        else:
            taken, total = end, after
    return taken, total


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
def gather(scratch: Scratch, count: int, best: float, cutoff: float) -> int:
    """List the tokens that reach the cutoff, in groups: eight for each halving of the probability."""
    found, listed = 0, scratch.spare
    for i in range(0, count, BLOCK):
        if scratch.block_tops[i // BLOCK] >= cutoff:
            for token in range(i, i + BLOCK):
                listed[found] = token
                found += scratch.probabilities[token] >= cutoff  # not an `if`, which could not be predicted
    top = scalar(float_bits(zeros(1, 1) + best))
    out, starts = scratch.candidates, scratch.group_starts
    distribute(out, starts, listed, found, scratch.probabilities, top, GROUP_SHIFT, 2**31 - 1)
    return found


@inline
def sort(scratch: Scratch, tokens: Words, count: int) -> None:
    """A radix sort, the likeliest first. Equals keep their order."""
    spare, starts = scratch.spare, scratch.digit_starts
    for shift in range(0, 32, 8):
        distribute(spare, starts, tokens, count, scratch.probabilities, INFINITY_BITS, shift, DIGITS - 1)
        tokens, spare = spare, tokens


@inline
def distribute(
    out: Words, starts: Words, tokens: Words, count: int, values: Floats, top: int, shift: int, mask: int
) -> None:
    """Order tokens by one digit of their distance below `top`. Positive floats order as their bits do."""
    bits = as_words(values)
    for digit in range(DIGITS + 1):
        starts[digit] = 0
    for i in range(count):
        starts[min((top - bits[tokens[i]]) >> shift & mask, DIGITS - 1)] += 1
    for digit in range(DIGITS):
        starts[digit + 1] += starts[digit]
    for i in range(count - 1, -1, -1):
        digit = min((top - bits[tokens[i]]) >> shift & mask, DIGITS - 1)
        starts[digit] -= 1
        out[starts[digit]] = tokens[i]


@inline
def carve(memory: Floats, stride: int) -> Scratch:
    candidates = as_words(memory) + stride
    starts = candidates + 2 * stride + BLOCK
    block_tops = as_floats(starts) + 2 * (DIGITS + 1)
    return Scratch(memory, candidates, candidates + stride, starts, starts + DIGITS + 1, block_tops)
