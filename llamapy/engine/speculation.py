"""Speculative decoding: a step reads all the weights anyway, so let it compute some guessed tokens too.

A guess is right if the sampler, with the coin that it would have used anyway, draws that very token. The
logits after it are then already there. Logits do not depend on the batch, so the text is exactly that of
plain decoding, and guesses decide only how many steps it takes.
"""

import time
from collections import deque

from ..kv_cache.pages import Chunk, KVCache, Sequence
from .drafters import Drafter, NewDrafter
from .request import Request

MAX_DRAFT_TOKENS = 15  # for a sequence, in one step
EXTRA_TOKEN = 0.12  # what one more token typically adds to the time of a one-token step


class Speculator:
    def __init__(self, new_drafter: NewDrafter, cache: KVCache, capacity: int) -> None:
        self._new_drafter, self._cache, self._capacity = new_drafter, cache, capacity
        self._drafters: dict[Sequence, Drafter] = {}
        self._prices: dict[int, DraftCost] = {}  # by the number of sequences in a step
        self._timed: tuple[DraftCost, int, float] | None = None  # this step's guesses, and when it began

    def add_drafts(self, batch: dict[Request, Chunk]) -> None:
        """Lengthen the chunks, with what room and pages the batch leaves."""
        cache, began, self._timed = self._cache, time.perf_counter(), None
        for sequence in self._drafters.keys() - cache.sequences:  # finished, or set aside
            self._drafters.pop(sequence).close()
        if any(chunk.stop - chunk.start > 1 for chunk in batch.values()):
            return  # a prompt keeps the cores busy as it is
        price = self._prices.get(len(batch)) or self._prices.setdefault(len(batch), DraftCost(len(batch)))

        room, guessed = self._capacity - len(batch), 0
        for request, (sequence, start, stop, wanted, _) in batch.items():
            most = min(MAX_DRAFT_TOKENS, room - guessed, request.max_draft_tokens()) if wanted else 0
            if most <= 0:
                continue
            if sequence not in self._drafters:
                self._drafters[sequence] = self._new_drafter(sequence.salt)
            if guesses := self._drafters[sequence].guess(sequence.tokens, most, price.min_chance):
                with cache:
                    end = cache.reserve(sequence, stop + len(guesses))
                batch[request] = Chunk(sequence, start, end, range(start, end), tuple(guesses[: end - stop]))
                guessed += end - stop
        self._timed = price, guessed, began

    def step_ended(self) -> None:
        if self._timed:
            price, guessed, began = self._timed
            price.add(guessed, time.perf_counter() - began)


def was_guessed(request: Request, chunk: Chunk) -> bool:
    """Whether the step has already computed what follows the token that the request has just taken."""
    return request.sequence is chunk.sequence and request.first_wanted < chunk.confirmed()


class DraftCost:
    """The time that a guess takes, in tokens of plain decoding. It is measured, because it runs from a
    twentieth where memory is the limit to nearly one on a slow CPU or in a large batch."""

    def __init__(self, sequences: int) -> None:
        self._sequences, self._last = sequences, (0, 0.0)
        expected = EXTRA_TOKEN * sequences / (1 + EXTRA_TOKEN * (sequences - 1))
        self._recent = deque([expected] * 5, maxlen=21)
        self._update()

    def add(self, guesses: int, seconds: float) -> None:
        """Compare a step with the one before, since a machine's speed drifts."""
        (fewer, shorter), (more, longer) = sorted([self._last, (guesses, seconds)])
        self._last = guesses, seconds
        if fewer < more and shorter and longer:
            each = (longer - shorter) / (more - fewer)
            self._recent.append(each * self._sequences / max(shorter - fewer * each, 1e-9))
            self._update()

    def _update(self) -> None:
        price = max(
            sorted(self._recent)[len(self._recent) // 2], EXTRA_TOKEN * 2 / 3
        )  # a median skips hiccups
        # A guess must beat its price by a margin. Near-certain ones always run, which keeps the price fresh.
        self.min_chance = min(2 * price / (1 + price), 0.9)
