"""Choosing the next token from logits, exactly as llama2.c does, so that a seed gives its text."""

import math
import os

import numpy as np

from .backends.cpu.native import load_libraries
from .errors import Error
from .quant import padded

NOT_FINITE = "the model computed NaN or infinity: its weights are damaged; get the file again"
MASK_64 = 2**64 - 1
NUMBER = int, float, np.integer, np.floating


class Random:
    """The xorshift64* generator."""

    def __init__(self, seed: int | None) -> None:
        seed = int.from_bytes(os.urandom(8)) if seed is None else int(seed)
        self._state = seed & MASK_64 or 0x9E3779B97F4A7C15  # a state of 0 would stay 0

    def coin(self) -> float:
        """Uniform in [0, 1), with the 24 bits that a float32 holds."""
        state = self._state
        state ^= state >> 12
        state ^= state << 25 & MASK_64
        state ^= state >> 27
        self._state = state
        return ((state * 0x2545F4914F6CDD1D & MASK_64) >> 40) / 2**24


class Sampler:
    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        if not (isinstance(temperature, NUMBER) and 0 <= temperature < 1e38):
            raise Error(f"the temperature is {temperature!r}, but must be a number from 0 up")
        if not (isinstance(top_p, NUMBER) and 0 <= top_p <= 1):
            raise Error(f"top_p is {top_p!r}, but must be a number from 0 to 1")
        if not (seed is None or isinstance(seed, int | np.integer)):
            raise Error(f"the seed is {seed!r}, but must be a whole number")
        self._temperature, self._top_p, self._random = float(temperature), float(top_p), Random(seed)

    def sample(self, logits: np.ndarray, workspace: "Workspace") -> int:
        best = int(logits.argmax())  # a NaN counts as the largest
        largest = float(logits[best])
        if not math.isfinite(largest):
            raise Error(NOT_FINITE)
        if self._temperature < 1e-30:  # 0, or too near it to divide by
            return best

        count, call = len(logits), workspace.kernels.call
        probabilities, candidates = workspace.addresses
        workspace.probabilities[:count] = logits
        call("softmax", probabilities, count, largest, self._temperature)
        coin = self._random.coin()
        if self._top_p in (0, 1) or count == 1:
            return call("draw", probabilities, count, coin)

        # All tokens below this cutoff together cannot matter, and leaving them out shortens the sort.
        cutoff = (1 - self._top_p) / (count - 1)
        found = call("gather_candidates", candidates, probabilities, count, cutoff)
        workspace.candidates[:found].sort()
        return (
            call("draw_from_nucleus", candidates, found, probabilities, self._top_p, coin) if found else best
        )


class Workspace:
    """The compiled loops of `kernels/sampling.py`, and their memory. Samplers take turns with it."""

    def __init__(self, vocab_size: int) -> None:
        self.kernels = load_libraries("common")["common"]
        self.probabilities = np.zeros(padded(vocab_size), np.float32)
        self.candidates = np.zeros(vocab_size, np.int64)
        self.addresses = self.probabilities.ctypes.data, self.candidates.ctypes.data
