"""Choosing the next token from logits. With llama2.c's options, a seed gives llama2.c's text."""

import os
from typing import TYPE_CHECKING

import numpy as np

from ..errors import Error
from .draw import NO_TOKEN, Draw
from .logprobs import NOT_FINITE, Logprob, log_softmax
from .options import Options

if TYPE_CHECKING:
    from .constraint import Constraint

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


class Sampler:
    """One request's choices, with a random stream of its own. The back end makes the draws."""

    def __init__(
        self,
        options: Options,
        prompt: list[int],
        vocab_size: int,
        constraint: Constraint | None = None,
        suppressed: list[int] | None = None,
    ) -> None:
        """The model's makers forbid the `suppressed` tokens."""
        self._suppressed = suppressed
        self._options, self._vocab_size, self.constraint = options, vocab_size, constraint
        top_k = options["top_k"] if options["top_k"] < vocab_size else 0
        self._settings = vocab_size, options["temperature"], top_k, options["top_p"], options["min_p"]
        self._random = Random(options["seed"])
        self._coin = self._random.coin()  # decides the next token

        self._biases = None  # (tokens, what to add to their logits)
        if biases := options["logit_bias"]:
            self._biases = np.array(list(biases)), np.array(list(biases.values()), np.float32)
        self._seen: set[int] = set()  # for the repeat penalty: the tokens of prompt and reply
        if options["repeat_penalty"] != 1:
            self._seen = {token for token in prompt if token < vocab_size}
        self._chosen: dict[int, int] = {}  # how often each token was generated
        self._own_logprobs = np.empty(0)  # of the row being drawn from, before any option
        self.logprobs: list[Logprob] | None = None if options["logprobs"] is None else []

    def prepare(self, logits: np.ndarray, row: int) -> Draw:
        """Adjust a row of a step's logits. No state changes, so an interrupted step can be repeated."""
        scores = logits[row, : self._vocab_size]
        if self.logprobs is not None:
            self._own_logprobs = log_softmax(scores)
        self._adjust(scores)
        return Draw(row, *self._settings, self._coin)

    def accept(self, token: int) -> None:
        """Note the token that was drawn, and toss the coin for the next one."""
        if token == NO_TOKEN:
            raise Error(f"logit_bias rules out every token, or {NOT_FINITE}" if self._biases else NOT_FINITE)
        self._coin = self._random.coin()
        self._chosen[token] = self._chosen.get(token, 0) + 1
        if self._options["repeat_penalty"] != 1:
            self._seen.add(token)
        if self.constraint:
            self.constraint.accept(token)
        if self.logprobs is not None:
            self.logprobs.append(Logprob.of(token, self._own_logprobs, self._options["logprobs"] or 0))
            self._own_logprobs = np.empty(0)

    def score(self, logits: np.ndarray, row: int, token: int) -> Logprob:
        """The log-probability of a token of the prompt."""
        return Logprob.of(token, log_softmax(logits[row, : self._vocab_size]), self._options["logprobs"] or 0)

    def _adjust(self, scores: np.ndarray) -> None:
        options = self._options
        if self._biases:
            scores[self._biases[0]] += self._biases[1]
        if self._seen:  # transformers' penalty, which counts the prompt
            tokens, penalty = np.fromiter(self._seen, int), options["repeat_penalty"]
            scores[tokens] = np.where(scores[tokens] < 0, scores[tokens] * penalty, scores[tokens] / penalty)
        if options["presence_penalty"] or options["frequency_penalty"]:  # OpenAI's, which do not
            tokens, counts = np.fromiter(self._chosen, int), np.fromiter(self._chosen.values(), int)
            scores[tokens] -= options["presence_penalty"] + options["frequency_penalty"] * counts
        if self._suppressed:
            scores[self._suppressed] = -np.inf
        if self.constraint:
            self.constraint.rule_out(scores, is_greedy=options["temperature"] == 0)
