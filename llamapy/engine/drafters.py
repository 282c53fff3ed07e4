"""Two cheap ways to draft a sequence's next tokens: from its own past, or with a small model.

A rejected token costs time and nothing else. Each drafter tracks its acceptance rate, and ends a draft where
the chance that all of it is accepted falls below `min_chance`.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import numpy as np

from ..errors import CacheFull
from ..kv_cache import Chunk, Sequence
from .runner import ModelRunner

DECAY = 0.97  # of an acceptance rate, from one outcome to the next: about the last thirty count
MAX_MATCH = 16  # tokens. Longer matches share the acceptance rate of this length


class Drafter(Protocol):
    def propose(self, tokens: list[int], limit: int, min_chance: float) -> list[int]:
        """What follows `tokens`, which have grown since the last call."""

    def close(self) -> None: ...


type NewDrafter = Callable[[str | None], Drafter]  # for a sequence with that salt


class RunningAverage:
    """It starts from an expected value, which counts as four outcomes."""

    def __init__(self, expected: float) -> None:
        self.value, self._weight = expected, 4.0

    def add(self, outcome: float) -> None:
        self._weight = self._weight * DECAY + 1
        self.value += (outcome - self.value) / self._weight


class PromptLookup:
    """If the last few tokens have occurred before, draft what followed them then.

    Every new token shows whether that would have been right, so it learns even while it drafts nothing.
    """

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that searching is a string method
        self._matched = 0  # how many of the last tokens also occur earlier in the text
        self._source = 0  # where that earlier match ends, and the draft is copied from
        self._copied_to = 0  # where the last long match ended
        # For matches of 0, 1, 2 to 3, 4 to 7, 8 to 15 and more tokens.
        self._rates = [RunningAverage(expected) for expected in (0, 0.1, 0.3, 0.6, 0.75, 0.9)]

    def propose(self, tokens: list[int], limit: int, min_chance: float) -> list[int]:
        if not self._text:
            self._text, self._matched = "".join(map(_character, tokens)), MAX_MATCH
            self._search()
        for token in tokens[len(self._text) :]:
            self._add(_character(token))

        draft: list[int] = []
        chance = 1.0
        while len(draft) < limit:
            chance *= self._rates[min(self._matched + len(draft), MAX_MATCH).bit_length()].value
            if chance <= min_chance:
                break
            source = self._source + len(draft)  # a short loop runs on into the draft itself
            draft.append(tokens[source] if source < len(tokens) else draft[source - len(tokens)])
        return draft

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


class ModelDrafter:
    """A small model's likeliest tokens, for as long as it is sure enough of them."""

    def __init__(self, model: ModelRunner, vocab_size: int, salt: str | None) -> None:
        """`vocab_size` counts the ids that both models have."""
        self._model, self._vocab_size, self._sequence = model, vocab_size, Sequence(salt=salt)
        self._unchecked: list[tuple[int, float]] = []  # the last draft, with each token's probability
        self._acceptance, self._confidence = RunningAverage(0.6), RunningAverage(0.5)

    def propose(self, tokens: list[int], limit: int, min_chance: float) -> list[int]:
        new_tokens = tokens[len(self._sequence.tokens) :]
        self._sequence.tokens += [min(token, self._vocab_size - 1) for token in new_tokens]
        self._update_rates(new_tokens)

        limit, chance = min(limit, self._model.config.seq_len + 1 - len(tokens)), 1.0
        draft: list[int] = []
        while len(draft) < limit and chance * self._acceptance.value > min_chance:
            if (rows := self._logits_after(draft)) is None:
                break
            logits = rows[0, : self._vocab_size]
            draft.append(int(logits.argmax()))
            with np.errstate(all="ignore"):  # a damaged model is never sure
                confidence = float(np.nan_to_num(1 / np.exp(logits - logits[draft[-1]]).sum()))
            self._unchecked.append((draft[-1], confidence))
            chance *= min(confidence * self._acceptance.value / max(self._confidence.value, 1e-6), 1)
        return draft

    def _update_rates(self, new_tokens: list[int]) -> None:
        unchecked, self._unchecked = self._unchecked, []
        if not unchecked:  # having backed off, try again now and then
            self._acceptance.value += (1 - self._acceptance.value) / 500
        for (drafted, confidence), token in zip(unchecked, new_tokens, strict=False):
            self._acceptance.add(drafted == token)
            self._confidence.add(confidence)
            if drafted != token:
                break

    def _logits_after(self, draft: list[int]) -> np.ndarray | None:
        """None if the cache is full. Draft tokens never count as computed, so there is nothing to undo."""
        sequence, slot = self._sequence, len(self._sequence.tokens) + len(draft) - 1
        if not draft:
            with suppress(CacheFull):
                return self._model.prefill(sequence, first_wanted=slot)
            return None
        with self._model.cache:
            if self._model.cache.reserve(sequence, slot + 1) <= slot:
                return None
        return self._model.forward([Chunk(sequence, slot, slot + 1, [slot], (draft[-1],))])

    def close(self) -> None:
        with self._model.cache:
            self._model.cache.release(self._sequence)
