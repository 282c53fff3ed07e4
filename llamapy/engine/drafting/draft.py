"""What all sources of guesses share."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..request import Request

DECAY = 0.97  # of an average, from one outcome to the next: about the last thirty count


class Guess(NamedTuple):
    chance: float  # that the token is accepted, if the draft before it is
    token: int


NO_GUESS = Guess(0.0, -1)


@dataclass(eq=False)
class Draft:
    """It grows during one step."""

    request: Request
    limit: int  # of its length
    tokens: list[int] = field(default_factory=list)
    chance: float = 1.0  # that all of them are accepted


class RunningAverage:
    """It starts from an expected value, which counts as four outcomes."""

    def __init__(self, expected: float) -> None:
        self.value, self._weight = expected, 4.0

    def add(self, outcome: float) -> None:
        self._weight = self._weight * DECAY + 1
        self.value += (outcome - self.value) / self._weight


class Record:
    """How often a source's guesses were right, beside how sure it was of them."""

    def __init__(self, acceptance: float, confidence: float) -> None:
        self.acceptance, self._confidence = RunningAverage(acceptance), RunningAverage(confidence)

    def add(self, guess: Guess, token: int) -> None:
        self.acceptance.add(guess.token == token)
        self._confidence.add(guess.chance)

    def corrected(self, guess: Guess) -> Guess:
        """A source that has been too sure is believed less."""
        trust = self.acceptance.value / max(self._confidence.value, 1e-6)
        return Guess(min(guess.chance * trust, 0.98), guess.token)
