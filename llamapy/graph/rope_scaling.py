"""How models slow RoPE down, to read longer texts than they were first trained on."""

import math
from dataclasses import dataclass

import numpy as np

from ..errors import Error, check_fields, is_positive

LLAMA3_TURNS = 1.0, 4.0  # the usual `few_turns` and `many_turns`
YARN_TURNS = 1.0, 32.0
STOPPED = 1e30  # GGUF's divisor for a pair that is not to turn


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def exact_share(part: int, whole: int) -> float:
    """part / whole, but never a bit less: transformers multiplies it by `whole`, and rounds down."""
    return part / whole if part / whole * whole >= part else math.nextafter(part / whole, 1)


@dataclass(frozen=True)
class RopeScaling:
    """`linear` slows every pair down by the factor. `llama3` and `yarn` do that to the pairs that make few
    turns over the original context, leave those that make many, and blend between; they differ in the blend.
    `proportional` is `linear` for a share of the pairs, and stops the rest. `table` lists a divisor for each
    pair, and `longrope` has one such table for long texts and another for those of the original length."""

    kind: str
    factor: float = 1.0
    original_length: int = 1
    few_turns: float = 1.0
    many_turns: float = 2.0
    truncate: bool = True  # yarn's blend starts and ends at whole pairs
    magnitude: float = 1.0  # multiplies queries and keys, which sharpens attention
    table: tuple[float, ...] = ()
    short_table: tuple[float, ...] = ()
    share: float = 1.0

    def __post_init__(self) -> None:
        check_fields(self)
        if self.kind not in ("linear", "llama3", "yarn", "proportional", "table", "longrope"):
            raise Error(f"RoPE scaling of the kind {self.kind!r} is not supported")
        if self.few_turns >= self.many_turns:
            raise Error(f"RoPE scaling cannot blend from {self.few_turns} turns up to {self.many_turns}")
        if len(self.short_table) != len(self.table) * (self.kind == "longrope"):
            raise Error("the two tables of RoPE divisors must be of one length")
        tabled = self.kind in ("table", "longrope")
        if bool(self.table) != tabled or not all(map(is_positive, self.table + self.short_table)):
            raise Error("the table of RoPE divisors must hold positive numbers")

    def stretched(self, length: int) -> int:
        """The context length. Model cards say to add yarn to the settings, and leave the old length there."""
        stretched = min(int(self.factor * self.original_length), 2**31 - 1)
        return max(length, stretched) if self.kind == "yarn" else length

    def divisors(self, theta: float, frequencies: np.ndarray) -> np.ndarray:
        """(head_size / 2,): by how much each of the unscaled frequencies is slowed down."""
        head_size = 2 * len(frequencies)
        if self.table:
            return np.array(self.table)
        if self.kind in ("linear", "proportional"):
            return np.where(np.arange(head_size // 2) < self.share * head_size // 2, self.factor, STOPPED)
        if self.kind == "llama3":
            turns = frequencies * self.original_length / math.tau
            slowed = np.interp(turns, [self.few_turns, self.many_turns], [1, 0])
        else:
            first, last = (  # the pairs that make so many turns
                head_size / 2 * math.log(self.original_length / (math.tau * turns), theta)
                for turns in (self.many_turns, self.few_turns)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_size - 1)
            slowed = np.clip((np.arange(head_size // 2) - first) / (last - first or 0.001), 0, 1)
        return 1 / (1 - slowed + slowed / self.factor)

    def as_rule(self, theta: float, frequencies: np.ndarray) -> RopeScaling:
        """A table as a rule that gives the same divisors, if one does. Not every format can hold a table."""
        divisors, factor = np.array(self.table), max(self.table)
        if self.magnitude == 1 and divisors[0] < STOPPED / 2 < factor:
            share = exact_share(int(sum(divisors < STOPPED / 2)), len(divisors))
            rule = RopeScaling("proportional", self.table[0], share=share)
            return rule if np.allclose(rule.divisors(theta, frequencies), divisors, rtol=1e-5) else self
        if self.magnitude != 1 or factor <= 1:
            return self
        pair = np.argmax(divisors > 1)  # the first that is slowed down tells the original length
        turns = np.interp((1 - 1 / divisors[pair]) / (1 - 1 / factor), [0, 1], LLAMA3_TURNS[::-1])
        length = min(turns * math.tau / frequencies[pair], 2**30)
        for whole in round(length), math.floor(length):
            rule = RopeScaling("llama3", factor, whole, *LLAMA3_TURNS)
            if np.allclose(rule.divisors(theta, frequencies), divisors, rtol=1e-5, atol=0):
                return rule
        return self
