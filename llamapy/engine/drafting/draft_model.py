"""A small model's guesses, for all of a step's drafts in one batch."""

from contextlib import suppress

import numpy as np

from ...errors import CacheFull
from ...kv_cache import Chunk, Sequence
from ..runner import ModelRunner
from .draft import NO_GUESS, Draft, Guess, Record

MAX_LAG = 16  # tokens. A sequence that is further behind catches up in steps of its own


class Shadow:
    """The draft model's copy of a sequence."""

    def __init__(self, salt: str | None) -> None:
        self.sequence, self.record = Sequence(salt=salt), Record(0.6, 0.5)
        self.written = 0  # slots with keys and values in this step, those of the draft included
        self.unchecked: list[tuple[int, Guess]] = []  # the last draft's guesses, each with its slot
        self.draft: list[int] = []  # that they were made for


class DraftModel:
    def __init__(self, runner: ModelRunner, vocab_size: int) -> None:
        """`vocab_size` counts the ids that both models have."""
        self._runner, self._cache, self._vocab_size = runner, runner.cache, vocab_size

    def follow(self, shadow: Shadow, tokens: list[int]) -> None:
        known, unchecked, shadow.unchecked, shadow.written = shadow.sequence.tokens, shadow.unchecked, [], 0
        if not unchecked:  # having backed off, try again now and then
            shadow.record.acceptance.value += (1 - shadow.record.acceptance.value) / 500
        for slot, guess in unchecked:
            if slot < len(tokens) and tokens[len(known) : slot] == shadow.draft[: slot - len(known)]:
                shadow.record.add(guess, tokens[slot])
        known += [min(token, self._vocab_size - 1) for token in tokens[len(known) :]]

    def guesses(self, drafts: dict[Draft, Shadow]) -> dict[Draft, Guess]:
        """Its likeliest tokens, also when sampling: those are accepted more often than drawn ones."""
        chunks, room = {}, self._runner.capacity
        for draft, shadow in drafts.items():
            if (chunk := self._next_chunk(shadow, draft.tokens)) and chunk.stop - chunk.start <= room:
                chunks[draft], room = chunk, room - (chunk.stop - chunk.start)
        if not chunks:
            return {}
        guesses = {}
        for draft, logits in zip(chunks, self._runner.forward(list(chunks.values())), strict=True):
            shadow, stop = drafts[draft], chunks[draft].stop
            with self._cache:  # draft tokens never count as computed, so there is nothing to undo
                self._cache.advance(shadow.sequence, len(shadow.sequence.tokens))
            guess = _likeliest(logits[: self._vocab_size])
            shadow.written, shadow.draft = stop, draft.tokens
            shadow.unchecked.append((stop, guess))
            guesses[draft] = shadow.record.corrected(guess)
        return guesses

    def _next_chunk(self, shadow: Shadow, draft: list[int]) -> Chunk | None:
        """Up to the draft's end. None if that passes the model's context, or its cache is full."""
        sequence, stop = shadow.sequence, len(shadow.sequence.tokens) + len(draft)
        if stop > self._runner.config.seq_len or any(token >= self._vocab_size for token in draft):
            return None
        if len(sequence.tokens) - sequence.computed > MAX_LAG:
            with suppress(CacheFull):
                self._runner.prefill(sequence, stop=len(sequence.tokens) - 1)
            if sequence.computed < len(sequence.tokens) - 1:
                return None
        start = max(sequence.computed, shadow.written)
        with self._cache:
            self._cache.slide(sequence)
            if start >= stop or self._cache.reserve(sequence, stop) < stop:
                return None
        return Chunk(sequence, start, stop, [stop - 1], tuple(draft[max(start - len(sequence.tokens), 0) :]))

    def release(self, shadow: Shadow) -> None:
        with self._cache:
            self._cache.release(shadow.sequence)


@np.errstate(all="ignore")
def _likeliest(logits: np.ndarray) -> Guess:
    token = int(logits.argmax())
    probability = float(1 / np.exp(logits - logits[token]).sum())
    return Guess(probability, token) if probability > 0 else NO_GUESS  # a damaged model gives NaN
