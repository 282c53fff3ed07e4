"""From logits to a token. Sums round as run.c's do: in float32, from left to right."""

import math

from numba import float32

from ....quant import BLOCK
from ..abi import DIGITS, Floats, Sampling, SamplingMemory, Words
from .language import as_words, inline, round_up
from .simd import exp, load, max_lanes, scalar, store, sum_lanes, zeros

LEAST = 1e-37  # a token less likely than this is ruled out


def sample(memory: SamplingMemory, settings: Sampling, largest: float, coin: float) -> int:
    """Temperature, then top-k, then top-p of what that leaves, then min-p."""
    count, probabilities, candidates = memory.vocab_size, memory.scores, memory.candidates
    top_k, top_p = settings.top_k, settings.top_p
    best = softmax(probabilities, memory.block_tops, count, largest, settings.temperature)
    if not top_k and top_p >= 1 and not settings.min_p:
        return draw(probabilities, count, coin)

    # Only the likeliest tokens need sorting: lower a cutoff until it lets enough through. All the tokens
    # below `floor` together cannot matter.
    floor = LEAST if top_k else min(max(LEAST, settings.min_p * best, (1 - top_p) / count), best)
    found, enough, cutoff = 0, False, 1.0 * best
    while not enough:
        cutoff = max(cutoff / 16, floor)
        found, mass = gather(candidates, probabilities, memory.block_tops, count, float32(cutoff))
        enough = cutoff == floor or (found >= top_k if top_k else mass > top_p + 0.002)
    sort_likeliest_first(candidates, found, probabilities, memory.spare, memory.digit_counts)

    if top_k:
        found, mass = min(found, top_k), float32(0)
        for rank in range(found):
            mass += probabilities[candidates[rank]]
        top_p *= mass
    kept, nucleus = 0, float32(0)
    while kept < found and nucleus <= top_p and probabilities[candidates[kept]] >= settings.min_p * best:
        nucleus += probabilities[candidates[kept]]
        kept += 1
    rank, total = 0, probabilities[candidates[0]]
    while rank + 1 < kept and total <= coin * nucleus:
        rank += 1
        total += probabilities[candidates[rank]]
    return candidates[rank] + 0


@inline
def softmax(values: Floats, block_tops: Floats, count: int, largest: float, temperature: float) -> float:
    """Turn logits into probabilities, in place. Notes each block's highest, and returns the very highest."""
    for i in range(count, round_up(count, BLOCK)):
        values[i] = -math.inf
    total = zeros(1, 1)
    for i in range(0, count, BLOCK):
        weights = exp(load(values + i, BLOCK) / temperature - largest / temperature)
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
def draw(probabilities: Floats, count: int, coin: float) -> int:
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
