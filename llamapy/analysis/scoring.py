"""Running the engine for a text's logits, and not to continue it."""

from collections.abc import Iterator

import numpy as np

from ..engine.loop import Engine
from ..engine.request import Request
from ..engine.runner import BATCH_CAPACITY


class Scoring(Request):
    """Fills an array with the logits of a sequence's last tokens."""

    def __init__(self, tokens: list[int], out: np.ndarray, reusable: bool) -> None:
        super().__init__(tokens, len(tokens) - len(out))
        self._out, self.reusable = out, reusable
        self.finish_reason = None if len(out) else "length"

    def read(self, logits: np.ndarray, rows: range) -> None:
        self._out[: len(rows)], self._out = logits[rows.start : rows.stop], self._out[len(rows) :]
        self.first_wanted += len(rows)
        if not len(self._out):
            self.finish_reason = "length"


def score(engine: Engine, tokens: list[int], count: int, reusable: bool = False) -> np.ndarray:
    """(count, vocab_size): what follows each of the last `count` tokens."""
    logits = np.empty((count, engine.runner.config.vocab_size), np.float32)
    request = Scoring(tokens, logits, reusable)
    try:
        engine.submit(request)
        while not request.finish_reason:
            engine.step_or_wait()
    finally:
        engine.scheduler.cancel(request)
    if request.error:
        raise request.error
    return logits


def logit_rows(engine: Engine, tokens: list[int], first: int) -> Iterator[np.ndarray]:
    """The logits after each token from `first` on. To save memory, they are computed a batch at a time."""
    for start in range(first, len(tokens), BATCH_CAPACITY):
        stop = min(start + BATCH_CAPACITY, len(tokens))
        yield from score(engine, tokens[:stop], stop - start, reusable=stop < len(tokens))
