"""How well a model predicts a text, measured as llama.cpp measures it, so that the figures compare."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ..errors import Error
from ..progress import Progress
from ..sampling.logprobs import log_softmax
from ..tokenizer import Tokenizer

type Scorer = Callable[[list[int], int], Iterator[np.ndarray]]  # as `scoring.logit_rows`


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    uncertainty: float  # its standard error
    chunks: int
    tokens: int  # that were scored
    # These three compare with a reference model.
    reference_perplexity: float | None = None
    kl_divergence: float | None = None  # the mean, in nats, of this model from the reference
    same_top_token: float | None = None  # as a share of the tokens


def cut_into_windows(tokenizer: Tokenizer, text: str, length: int, limit: int | None) -> list[list[int]]:
    """Each starts with BOS, in place of its first token, if the model's prompts do."""
    if not isinstance(text, str):
        raise Error(f"the text must be a string, not {type(text).__name__}")
    # Tokenise only as much text as the windows need, and 1,000 tokens more, so that the cut changes none.
    needed = len(text) if limit is None else limit * length + 1000
    characters, tokens = 2 * needed, list[int]()
    while len(tokens) < needed:
        characters *= 2
        tokens = tokenizer.encode(text[:characters], tokenizer.adds_bos, control_tokens=False)
        if characters >= len(text):
            break
    if len(tokens) < length:
        raise Error(f"the text has {len(tokens)} tokens, but a chunk needs {length}; lower --context")
    bos = tokenizer.prefix
    starts = range(0, len(tokens) - length + 1, length)[:limit]
    return [bos + tokens[start + len(bos) : start + length] for start in starts]


def measure(
    windows: list[list[int]], model: Scorer, reference: Scorer | None, progress: Progress
) -> Perplexity:
    """Only the second half of each window is scored, so that every prediction has some context."""
    losses, reference_losses, divergences, agreements = [], [], [], []
    for done, window in enumerate(windows, 1):
        first = len(window) // 2
        rows = [m(window[:-1], first) for m in (model, reference) if m]
        for target, *logits in zip(window[first + 1 :], *rows, strict=True):
            ours = log_softmax(logits[0])
            losses.append(-float(ours[target]))
            if reference:
                theirs = log_softmax(logits[1])
                reference_losses.append(-float(theirs[target]))
                agreements.append(ours.argmax() == theirs.argmax())
                divergences.append(kl_divergence(theirs, ours))
        progress("scoring", done, len(windows))

    perplexity = _exp_of_mean(losses)
    uncertainty = perplexity * float(np.std(losses)) / math.sqrt(max(len(losses) - 1, 1))
    if not reference:
        return Perplexity(perplexity, uncertainty, len(windows), len(losses))
    comparison = _exp_of_mean(reference_losses), float(np.mean(divergences)), float(np.mean(agreements))
    return Perplexity(perplexity, uncertainty, len(windows), len(losses), *comparison)


def kl_divergence(reference: np.ndarray, other: np.ndarray) -> float:
    """In nats, for one token's log-probabilities. Either may have unused ids at its end."""
    reference, other = reference[: len(other)], other[: len(reference)]
    return float((np.exp(reference) * (reference - other)).sum())


def _exp_of_mean(losses: list[float]) -> float:
    return math.exp(min(float(np.mean(losses)), 700))  # any more would overflow
