"""What drawing a token means, in NumPy. The fast kernel is tested against this definition."""

from typing import NamedTuple

import numpy as np


def draw(
    logits: np.ndarray,  # (vocab_size,)
    temperature: float = 1.0,  # below 1, likely tokens get likelier. 0 always takes the likeliest
    top_k: int = 0,  # keep only this many tokens. 0 is off
    top_p: float = 1.0,  # of those, keep the fewest that have more than this share in all. 0 and 1 are off
    min_p: float = 0.0,  # of those, keep the ones that are at least this share as likely as the likeliest
    coin: float = 0.5,  # a random number: at least 0, and below 1
) -> int:
    if temperature == 0:
        return int(logits.argmax())
    # A softmax. The weights need not sum to 1, since all that follows goes by their shares.
    weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)

    tokens = np.arange(len(logits))
    if top_k or 0 < top_p < 1 or min_p:
        tokens = np.argsort(-weights, kind="stable")[: top_k or None]  # the likeliest first
    if 0 < top_p < 1:
        tokens = tokens[: first_past(weights[tokens], top_p) + 1]
    tokens = tokens[weights[tokens] >= min_p * weights.max()]
    return int(tokens[first_past(weights[tokens], coin)])


def first_past(weights: np.ndarray, share: float) -> int:
    """Lay the weights end to end. This is the index of the one that covers the point `share` of the way."""
    ends = np.cumsum(weights)  # running sums
    return int(np.searchsorted(ends, share * ends[-1], side="right"))  # a binary search


class Draw(NamedTuple):
    """How the engine asks a back end for a token: a row of a step's logits, then `draw`'s settings."""

    row: int
    vocab_size: int  # columns past this are padding
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    coin: float


NO_TOKEN = -1  # a back end's answer if the largest logit is NaN or infinite
