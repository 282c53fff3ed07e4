"""What logits say about probabilities, for callers who want more than the token."""

import math
from dataclasses import dataclass

import numpy as np

from ..errors import Error

NOT_FINITE = (
    "the model computed NaN or infinity: its weights are damaged, or its keys or values exceed 16 bits;"
    " get the file again, or export it with --dtype f32"
)


@dataclass(frozen=True)
class Logprob:
    """How likely the model found a token, before any sampling option."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens in its place, in falling order

    @classmethod
    def of(cls, token: int, logprobs: np.ndarray, alternatives: int) -> Logprob:
        top: list[int] = []
        if alternatives:
            rank = max(len(logprobs) - alternatives, 0)
            reaching = np.flatnonzero(logprobs >= np.partition(logprobs, rank)[rank]).tolist()
            top = sorted(reaching, key=logprobs.item, reverse=True)[:alternatives]
        return cls(token, logprobs.item(token), {other: logprobs.item(other) for other in top})


def log_softmax(logits: np.ndarray) -> np.ndarray:
    if not math.isfinite(largest := logits.max()):
        raise Error(NOT_FINITE)
    shifted = logits - largest
    return shifted - np.log(np.exp(shifted).sum())
