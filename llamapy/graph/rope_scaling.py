"""How fast RoPE turns each pair of a head, and how models slow that down to stretch their context."""

import math
from dataclasses import dataclass

import numpy as np

from ..errors import Error, check_fields, is_positive

LLAMA3_TURNS = 1.0, 4.0  # the usual `few_turns` and `many_turns`
YARN_TURNS = 1.0, 32.0


def plain_frequencies(theta: float, head_size: int) -> np.ndarray:
    """(head_size / 2,), in radians a position: from 1 down to nearly 1 / theta."""
    return theta ** -(np.arange(0, head_size, 2) / head_size)


def turned(keys: np.ndarray, deltas: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Cached keys, (tokens, layers, heads, head_size), as if each stood `deltas[token]` positions later.

    Turns add up, and to turn a pair is to multiply it, as a complex number, by e^(i angle).
    """
    pairs = np.ascontiguousarray(keys, np.float32).view(np.complex64)
    turns = np.exp(1j * deltas[:, None, None, None] * frequencies).astype(np.complex64)
    new = (pairs * turns).view(np.float32)
    return np.where(abs(new) <= np.finfo(keys.dtype).max, new, np.nan)  # as attention marks an overflow


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


@dataclass(frozen=True)
class RopeScaling:
    """`linear` slows every pair down by the factor. `llama3` and `yarn` do that to the pairs that make few
    turns over the original context, leave those that make many, and blend between; they differ in the blend.
    `table` lists a divisor for each pair."""

    kind: str
    factor: float = 1.0
    original_length: int = 1
    few_turns: float = 1.0
    many_turns: float = 2.0
    truncate: bool = True  # yarn's blend starts and ends at whole pairs
    magnitude: float = 1.0  # multiplies queries and keys, which sharpens attention
    table: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        check_fields(self)
        if self.kind not in ("linear", "llama3", "yarn", "table"):
            raise Error(f"RoPE scaling of the kind {self.kind!r} is not supported")
        if self.few_turns >= self.many_turns:
            raise Error(f"RoPE scaling cannot blend from {self.few_turns} turns up to {self.many_turns}")
        if bool(self.table) != (self.kind == "table") or not all(map(is_positive, self.table)):
            raise Error("the table of RoPE divisors must hold positive numbers")

    def stretched(self, length: int) -> int:
        """The context length. Model cards say to add yarn to the settings, and leave the old length there."""
        return (
            max(length, min(int(self.factor * self.original_length), 2**31 - 1))
            if self.kind == "yarn"
            else length
        )

    def divisors(self, theta: float, head_size: int) -> np.ndarray:
        """(head_size / 2,): by how much each pair is slowed down."""
        if self.kind == "table":
            return np.array(self.table)
        if self.kind == "linear":
            return np.full(head_size // 2, self.factor)
        if self.kind == "llama3":
            turns = plain_frequencies(theta, head_size) * self.original_length / math.tau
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

    @classmethod
    def from_table(cls, divisors: np.ndarray, theta: float, magnitude: float) -> RopeScaling:
        """As `llama3` if its usual rule gives these divisors, because not every format can hold a table."""
        table = cls("table", magnitude=magnitude, table=tuple(divisors.tolist()))
        factor, head_size = max(table.table), 2 * len(divisors)
        if magnitude != 1 or factor <= 1:
            return table
        pair = np.argmax(divisors > 1)  # the first that is slowed down tells the original length
        turns = np.interp((1 - 1 / divisors[pair]) / (1 - 1 / factor), [0, 1], LLAMA3_TURNS[::-1])
        length = min(turns * math.tau / plain_frequencies(theta, head_size)[pair], 2**30)
        for whole in round(length), math.floor(length):
            rule = cls("llama3", factor, whole, *LLAMA3_TURNS)
            if np.allclose(rule.divisors(theta, head_size), divisors, rtol=1e-5, atol=0):
                return rule
        return table
