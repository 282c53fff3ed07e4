"""Choosing the next token from logits. With llama2.c's options, a seed gives llama2.c's text."""

import math
import os
from collections import Counter
from dataclasses import dataclass

import numpy as np

from .backends.cpu.abi import DIGITS, Sampling, SamplingMemory, words
from .backends.cpu.native import load_libraries
from .errors import Error
from .options import Options
from .quant import BLOCK, aligned_zeros, padded
from .schema import Constraint

NOT_FINITE = "the model computed NaN or infinity: its weights are damaged; get the file again"
MASK_64 = 2**64 - 1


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


class Workspace:
    """The compiled part, `kernels/sampling.py`, and its memory. Samplers take turns with it."""

    def __init__(self, vocab_size: int) -> None:
        self.sample = load_libraries("common")["common"].function("sample")
        size = padded(vocab_size)
        self.scores = aligned_zeros(4 * size).view(np.float32)[:vocab_size]
        lists = [np.zeros(count, np.int32) for count in (size + 1, size + 1, DIGITS)]
        self.memory = SamplingMemory(vocab_size, self.scores, np.zeros(size // BLOCK, np.float32), *lists)


class Sampler:
    """One request's choices, with a random stream of its own."""

    def __init__(
        self, options: Options, prompt: list[int], workspace: Workspace, constraint: Constraint | None = None
    ) -> None:
        self._options, self._workspace, self.constraint = options, workspace, constraint
        self._random, count = Random(options.seed), len(workspace.scores)
        top_k, top_p = (
            options.top_k * (options.top_k < count),
            options.top_p if 0 < options.top_p < 1 else 2.0,
        )
        self._arguments = words(
            [workspace.memory, Sampling(options.temperature, top_k, top_p, options.min_p)]
        )

        biases = options.logit_bias or {}
        self._biases = (
            (np.array(list(biases)), np.array(list(biases.values()), np.float32)) if biases else None
        )
        self._seen = {token for token in prompt if token < count} if options.repeat_penalty != 1 else set()
        self._chosen = Counter[int]()

    def sample(self, logits: np.ndarray) -> int:
        scores = self._workspace.scores
        scores[:] = logits
        self._adjust(scores)
        token = int(scores.argmax())  # a NaN counts as the largest
        largest = scores.item(token)
        if not math.isfinite(largest):
            raise Error("logit_bias rules out every token" if math.isfinite(logits.max()) else NOT_FINITE)
        if self._options.temperature > max(abs(largest), 1) * 1e-30:  # else 0, or too near it to divide by
            token = self._workspace.sample(self._arguments + words([largest, self._random.coin()]))
        self._chosen[token] += 1
        if self._options.repeat_penalty != 1:
            self._seen.add(token)
        if self.constraint:
            self.constraint.accept(token)
        return token

    def _adjust(self, scores: np.ndarray) -> None:
        options = self._options
        if self._biases:
            scores[self._biases[0]] += self._biases[1]
        if self._seen:  # transformers' penalty, which counts the prompt
            tokens, penalty = np.fromiter(self._seen, int), options.repeat_penalty
            scores[tokens] = np.where(scores[tokens] < 0, scores[tokens] * penalty, scores[tokens] / penalty)
        if options.presence_penalty or options.frequency_penalty:  # OpenAI's, which do not
            tokens, counts = np.fromiter(self._chosen, int), np.fromiter(self._chosen.values(), int)
            scores[tokens] -= options.presence_penalty + options.frequency_penalty * counts
        if self.constraint:
            self.constraint.rule_out(scores)


@dataclass(frozen=True)
class Logprob:
    """How likely the model found a token, before any sampling option."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens in its place, in falling order

    @classmethod
    def of(cls, token: int, logits: np.ndarray, alternatives: int) -> "Logprob":
        logprobs, top = log_softmax(logits), list[int]()
        if alternatives:
            rank = max(len(logits) - alternatives, 0)
            reaching = np.flatnonzero(logprobs >= np.partition(logprobs, rank)[rank]).tolist()
            top = sorted(reaching, key=logprobs.item, reverse=True)[:alternatives]
        return cls(token, logprobs.item(token), {other: logprobs.item(other) for other in top})


def log_softmax(logits: np.ndarray) -> np.ndarray:
    if not math.isfinite(largest := logits.max()):
        raise Error(NOT_FINITE)
    shifted = logits - largest
    return shifted - np.log(np.exp(shifted).sum())
