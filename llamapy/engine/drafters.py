"""Two cheap ways to guess how a sequence goes on: from its own past, or with a small model.

A wrong guess costs time and nothing else. Each guesser keeps its own score, and stops where the chance
that all its guesses are right falls below what makes one worth checking.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from ..kv_cache.pages import Chunk, KVCache, Sequence

MEMORY = 0.97  # of a score, from one outcome to the next: about the last thirty count
MAX_MATCH = 16  # tokens; longer ones are scored with these


class Drafter(Protocol):
    def guess(self, tokens: list[int], most: int, min_chance: float) -> list[int]:
        """What follows `tokens`, which have grown since the last call."""

    def close(self) -> None: ...


type NewDrafter = Callable[[str | None], Drafter]  # for a sequence with that salt


class HitRate:
    """A running average that starts from an expectation, and soon gives it up."""

    def __init__(self, expected: float) -> None:
        self.value, self._weight = expected, 4.0

    def add(self, outcome: float) -> None:
        self._weight = self._weight * MEMORY + 1
        self.value += (outcome - self.value) / self._weight


class PromptLookup:
    """Where the last few tokens came before, what followed them then may follow again.

    Every new token shows whether that would have been right, so it learns without any guess being checked.
    """

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that searching is a string method
        self._matched = 0  # the text's last so many tokens also stand just before `_source`
        self._source = 0
        self._copied_to = 0  # where the last long match ended
        # For matches of 0, 1, 2 to 3, 4 to 7, 8 to 15 and more tokens.
        self._rates = [HitRate(expected) for expected in (0, 0.1, 0.3, 0.6, 0.75, 0.9)]

    def guess(self, tokens: list[int], most: int, min_chance: float) -> list[int]:
        if not self._text:
            self._text, self._matched = "".join(map(_character, tokens)), MAX_MATCH
            self._search()
        for token in tokens[len(self._text) :]:
            self._add(_character(token))

        guesses: list[int] = []
        chance = 1.0
        while len(guesses) < most:
            chance *= self._rates[min(self._matched + len(guesses), MAX_MATCH).bit_length()].value
            if chance <= min_chance:
                break
            source = self._source + len(guesses)  # in a short loop, this runs into the guesses themselves
            guesses.append(tokens[source] if source < len(tokens) else guesses[source - len(tokens)])
        return guesses

    def _add(self, character: str) -> None:
        self._text += character
        hit = self._matched > 0 and self._text[self._source] == character
        self._rates[self._matched.bit_length()].add(hit)
        self._matched = min(self._matched + 1, MAX_MATCH)
        if hit and self._matched >= 8:
            self._source = self._copied_to = self._source + 1
        else:
            self._search()

    def _search(self) -> None:
        """Shorten the match until it is found. After a small edit, copying goes on where it stopped."""
        text, matched = self._text, min(self._matched, len(self._text) - 1)
        while matched and (start := text.rfind(text[-matched:], 0, -1)) < 0:
            matched -= 1
        if matched and self._copied_to:
            resumed = text.find(text[-matched:], max(self._copied_to - matched, 0), -1)
            start = start if resumed < 0 else resumed
        self._matched, self._source = matched, start + matched if matched else 0

    def close(self) -> None:
        pass


def _character(token: int) -> str:
    return chr(token % 0x110000)


class DraftModel(NamedTuple):
    forward: Callable[[list[Chunk]], np.ndarray]
    cache: KVCache
    capacity: int  # tokens in one call of `forward`
    context: int
    vocab_size: int  # the ids that both models have


class ModelDrafter:
    """A small model's likeliest tokens, for as long as it is sure enough of them."""

    def __init__(self, model: DraftModel, salt: str | None) -> None:
        self._model, self._sequence = model, Sequence(salt=salt)
        self._unchecked: list[tuple[int, float]] = []  # the last guesses, and how sure it was of each
        self._hits, self._sureness = HitRate(0.6), HitRate(0.5)

    def guess(self, tokens: list[int], most: int, min_chance: float) -> list[int]:
        model, sequence = self._model, self._sequence
        new_tokens = tokens[len(sequence.tokens) :]
        sequence.tokens += [min(token, model.vocab_size - 1) for token in new_tokens]
        self._keep_score(new_tokens)

        most, chance = min(most, model.context + 1 - len(tokens)), 1.0
        guesses: list[int] = []
        while len(guesses) < most and chance * self._hits.value > min_chance:
            logits = self._after(guesses) if guesses else self._catch_up()
            if logits is None:
                break
            guesses.append(int(logits.argmax()))
            with np.errstate(all="ignore"):  # a damaged model is never sure
                sureness = float(np.nan_to_num(1 / np.exp(logits - logits[guesses[-1]]).sum()))
            self._unchecked.append((guesses[-1], sureness))
            chance *= min(sureness * self._hits.value / max(self._sureness.value, 1e-6), 1)
        return guesses

    def _keep_score(self, new_tokens: list[int]) -> None:
        unchecked, self._unchecked = self._unchecked, []
        if not unchecked:  # having backed off, try again now and then
            self._hits.value += (1 - self._hits.value) / 500
        for (guess, sureness), token in zip(unchecked, new_tokens, strict=False):
            self._hits.add(guess == token)
            self._sureness.add(sureness)
            if guess != token:
                break

    def _catch_up(self) -> np.ndarray | None:
        """The logits after the sequence's own tokens, unless the cache is too full."""
        cache, sequence, end = self._model.cache, self._sequence, len(self._sequence.tokens)
        with cache:
            if not sequence.pages:
                cache.adopt(sequence, *cache.match(sequence, end - 1))
        logits = None
        while (start := sequence.computed) < end:
            stop = min(start + self._model.capacity, end)
            with cache:
                cache.slide(sequence)
            logits = self._compute(Chunk(sequence, start, stop, [stop - 1]))
            if logits is None:
                break
            with cache:
                cache.advance(sequence, stop)
        return logits

    def _after(self, guesses: list[int]) -> np.ndarray | None:
        """The cache never counts a guess as computed, so there is nothing to take back."""
        slot = len(self._sequence.tokens) + len(guesses) - 1
        return self._compute(Chunk(self._sequence, slot, slot + 1, [slot], (guesses[-1],)))

    def _compute(self, chunk: Chunk) -> np.ndarray | None:
        with self._model.cache:
            if self._model.cache.reserve(chunk.sequence, chunk.stop) < chunk.stop:
                return None
        return self._model.forward([chunk])[0, : self._model.vocab_size]

    def close(self) -> None:
        with self._model.cache:
            self._model.cache.release(self._sequence)
