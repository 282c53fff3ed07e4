"""Growing a step's drafts, each from whichever source is surest of its next token."""

from collections.abc import Collection
from typing import NamedTuple

from ...kv_cache import Sequence
from .draft import NO_GUESS, Draft, Guess
from .draft_model import DraftModel, Shadow
from .lookup import PromptLookup
from .phrases import PhraseBook, PhraseLookup

SURE = 0.75  # a free guess with this chance is not worth asking the draft model about


class Sources(NamedTuple):
    """A sequence has its own, so one client's text never changes another's drafts."""

    lookup: PromptLookup
    phrases: PhraseLookup
    shadow: Shadow


class Drafter:
    def __init__(self, phrases: PhraseBook, model: DraftModel | None = None) -> None:
        self._phrases, self._model = phrases, model
        self._sources: dict[Sequence, Sources] = {}

    def keep_only(self, running: Collection[Sequence]) -> None:
        for sequence in self._sources.keys() - running:
            shadow = self._sources.pop(sequence).shadow
            if self._model:
                self._model.release(shadow)

    def grow(self, drafts: list[Draft], min_chance: float) -> None:
        """Add tokens for as long as the whole draft's chance stays above `min_chance`."""
        growing = {draft: self._follow(draft.request.sequence) for draft in drafts if not draft.tokens}
        while growing:
            guesses = {draft: _free_guess(draft, sources) for draft, sources in growing.items()}
            if self._model:
                unsure = {
                    draft: shadow
                    for draft, (*_, shadow) in growing.items()
                    if guesses[draft].chance < SURE
                    and draft.chance * shadow.record.acceptance.value > min_chance
                }
                guesses |= self._model.guesses(unsure)
            for draft, (chance, token) in guesses.items():
                draft.chance *= chance
                # A draft model's guess is mostly paid for by now, so with one, the bar is lower.
                if worthwhile := draft.chance > min_chance / (2 if self._model else 1):
                    draft.tokens.append(token)
                if not worthwhile or len(draft.tokens) == draft.limit:
                    del growing[draft]

    def _follow(self, sequence: Sequence) -> Sources:
        if sequence not in self._sources:
            self._sources[sequence] = Sources(
                PromptLookup(), PhraseLookup(self._phrases), Shadow(sequence.salt)
            )
        lookup, phrases, shadow = sources = self._sources[sequence]
        lookup.follow(sequence.tokens)
        phrases.follow(sequence.tokens)
        if self._model:
            self._model.follow(shadow, sequence.tokens)
        return sources


def _free_guess(draft: Draft, sources: Sources) -> Guess:
    tokens = draft.request.sequence.tokens
    copied = sources.lookup.guess(tokens, draft.tokens)
    common = sources.phrases.guess(tokens, draft.tokens) if copied.chance < SURE else NO_GUESS
    if copied.token == common.token:  # two witnesses
        return Guess(1 - (1 - copied.chance) * (1 - common.chance), copied.token)
    return max(copied, common)
