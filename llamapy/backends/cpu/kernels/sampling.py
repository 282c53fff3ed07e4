"""The sampler's loops over the vocabulary. Sums round as run.c's do: in float32, from left to right."""

import math

from numba import float32

from ....quant import BLOCK
from ..abi import Floats, Ints
from .language import as_words, round_up
from .simd import exp, load, max_lanes, scalar, store, sum_lanes, zeros


def softmax(values: Floats, count: int, largest: float, temperature: float) -> None:
    """Turn logits into probabilities, in place. The array is padded to a multiple of 32."""
    for i in range(count, round_up(count, BLOCK)):
        values[i] = -math.inf
    total = zeros(1, 1)
    for i in range(0, count, BLOCK):
        weights = exp(load(values + i, BLOCK) / temperature - largest / temperature)
        store(values + i, weights)
        # Adding one by one, run.c loses what lies below the total's last bit: enough to move the nucleus.
        # Rounding each term at that bit loses the same, without a chain of 32 additions.
        total = total + sum_lanes(weights + total - total)
    for i in range(0, count, BLOCK):
        store(values + i, load(values + i, BLOCK) / total)


def gather_candidates(candidates: Ints, probabilities: Floats, count: int, cutoff: float) -> int:
    """List the tokens that reach the cutoff, as integers that sort by falling probability, then by id."""
    found = 0
    for i in range(0, count, BLOCK):
        if scalar(max_lanes(load(probabilities + i, BLOCK))) >= cutoff:
            for token in range(i, min(i + BLOCK, count)):
                candidates[found] = (0x7FFFFFFF - as_words(probabilities)[token]) << 32 | token
                found += probabilities[token] >= cutoff  # not an `if`, which the CPU could not predict
    return found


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


def draw_from_nucleus(candidates: Ints, count: int, probabilities: Floats, top_p: float, coin: float) -> int:
    """The same among the fewest of the sorted candidates that together exceed `top_p`."""
    kept, nucleus = 0, float32(0)
    while kept < count and nucleus <= top_p:
        nucleus += probabilities[candidates[kept] & 0xFFFFFFFF]
        kept += 1
    total, token = float32(0), 0
    for rank in range(kept):
        token = candidates[rank] & 0xFFFFFFFF
        total += probabilities[token]
        if total > coin * nucleus:
            break
    return token
