"""What the engine works on: a sequence, and what to do with its logits."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

import numpy as np

from .errors import Error
from .kv_cache import Sequence
from .options import Options
from .sampler import Logprob, Sampler
from .tokenizer import TextStream

# Given the length of a reply that has filled the context: a shorter prompt for it, if there is one.
Shorten = Callable[[int], list[int] | None]


class Request(ABC):
    reusable = True  # later prompts may start as this one does

    def __init__(self, tokens: list[int], first_wanted: int) -> None:
        self.sequence = Sequence(tokens)
        self.first_wanted = first_wanted  # the tokens from this slot on have yet to give their logits
        self.cached_tokens: int | None = None  # that needed no computing; known once it has started
        self.finish_reason: str | None = None
        self.error: Error | None = None

    @abstractmethod
    def take(self, logits: np.ndarray) -> None:
        """(rows, vocab_size), from `first_wanted` on, and valid only during the call."""

    def fail(self, error: Error) -> None:
        """For this request's caller, who may not be the one running the step."""
        self.error, self.finish_reason = error, "error"

    def cancel(self) -> None:
        """Only a mark, which the next step acts on: the garbage collector may call this during a step."""
        self.finish_reason = self.finish_reason or "cancelled"


class Scoring(Request):
    """Fills an array with the logits of a sequence's last tokens."""

    def __init__(self, tokens: list[int], out: np.ndarray, reusable: bool) -> None:
        super().__init__(tokens, len(tokens) - len(out))
        self._out, self.reusable = out, reusable
        self.finish_reason = None if len(out) else "length"

    def take(self, logits: np.ndarray) -> None:
        self._out[: len(logits)], self._out = logits, self._out[len(logits) :]
        self.first_wanted += len(logits)
        if not len(self._out):
            self.finish_reason = "length"


class Generation(Request):
    """Continues a prompt."""

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        sampler: Sampler,
        text: TextStream,
        stop_ids: frozenset[int],
        context: int,
        token_count: int,
        shorten: Shorten | None = None,
    ) -> None:
        super().__init__(prompt, len(prompt) - 1)
        self._options, self._sampler, self._text, self._stop_ids = options, sampler, text, stop_ids
        self._context, self._shorten = context, shorten
        self._token_count = token_count  # the classifier's rows past this are padding, and never sampled
        self.prompt_length = len(prompt)
        self.tokens: list[int] = []  # the new ones
        self.logprobs: list[Logprob] | None = None if options.logprobs is None else []
        self.pieces: deque[str] = deque()  # text that the caller has yet to take
        if options.max_tokens == 0:
            self._finish("length")

    def take(self, logits: np.ndarray) -> None:
        """Sample the next token, and see whether it ends the text."""
        row, constraint = logits[0, : self._token_count], self._sampler.constraint
        token = self._sampler.sample(row)
        if token in self._stop_ids:
            return self._finish("stop")
        if self.logprobs is not None:
            self.logprobs.append(Logprob.of(token, row, self._options.logprobs or 0))
        self.tokens.append(token)
        self.sequence.tokens.append(token)
        self.pieces.append(self._text.add(token))
        if self._text.stopped or (constraint and constraint.complete):
            return self._finish("stop")
        if len(self.tokens) == self._options.max_tokens:
            return self._finish("length")
        if len(self.sequence.tokens) > self._context:  # the last position gave a token that has no place
            prompt = self._shorten and self._shorten(len(self.tokens))
            if not prompt:
                return self._finish("length")
            self.sequence, self.prompt_length = Sequence(prompt + self.tokens), len(prompt)
            self.cached_tokens = None
        self.first_wanted = len(self.sequence.tokens) - 1

    def _finish(self, reason: str) -> None:
        self.pieces.append(self._text.flush())
        self.finish_reason = reason
