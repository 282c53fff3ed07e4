"""What the engine works on: a sequence, and what to do with its logits."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from ..chat.scanner import Event, Scanner
from ..errors import Error
from ..kv_cache import Sequence
from ..sampling.draw import Draw
from ..sampling.logprobs import Logprob
from ..sampling.options import Options
from ..sampling.sampler import Sampler
from ..tokenizer import TextStream

# Called with the length of a reply that has filled the context. Returns a shorter prompt, if it can.
type Shorten = Callable[[int], list[int] | None]


class Request(ABC):
    reusable = True  # later prompts may start as this one does

    def __init__(self, tokens: list[int], first_wanted: int, salt: str | None = None) -> None:
        self.sequence = Sequence(tokens, salt=salt)
        self.round = 0  # the scheduler serves the lowest round first
        # When a chat drops turns, it gets a new sequence. The scheduler then frees the pages of this one.
        self.abandoned: Sequence | None = None
        self.first_wanted = first_wanted  # it needs the logits of the tokens from this slot on
        self.cached_tokens: int | None = None  # how many the prefix cache had; None until it starts
        self.finish_reason: str | None = None
        self.error: Error | None = None

    @abstractmethod
    def read(self, logits: np.ndarray, rows: range) -> Draw | None:
        """Gets its rows of a step's logits, from slot `first_wanted` on. Returns a `Draw` to get a token."""

    def take(self, token: int) -> None:
        """Gets the token that was drawn for it."""
        raise NotImplementedError

    def max_draft_tokens(self) -> int:
        """How many more tokens it could take in one step, if a draft were right."""
        return 0

    def forced_tokens(self) -> list[int]:
        """The next tokens, as far as a grammar has decided them."""
        return []

    def __enter__(self) -> Request:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        """An error while it is updated ends this request alone. So does Ctrl-C, which is passed on."""
        if error is None:
            return False
        self.fail(error if isinstance(error, Error) else Error("the request was interrupted"))
        return isinstance(error, Error)

    def fail(self, error: Error) -> None:
        """Keep the error for this request's caller, since another thread may be running the step."""
        self.error, self.finish_reason = error, "error"

    def cancel(self) -> None:
        """This only sets a mark for the next step, since the garbage collector may call it during one."""
        self.finish_reason = self.finish_reason or "cancelled"


class Generation(Request):
    """Continues a prompt."""

    prompt_logprobs: list[Logprob] | None = None

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        sampler: Sampler,
        text: TextStream,
        scanner: Scanner,
        stop_ids: frozenset[int],
        context: int,
        shorten: Shorten | None,
        speculate: bool,
    ) -> None:
        super().__init__(list(prompt), len(prompt) - 1, options["cache_salt"])
        self._options, self.sampler, self._text, self._stop_ids = options, sampler, text, stop_ids
        self._context, self._shorten, self._speculate = context, shorten, speculate
        self.prompt_length = len(prompt)
        self.tokens: list[int] = []  # the new ones
        self._scanner = scanner
        self.events: deque[Event] = deque()  # that the caller has yet to take
        if options["max_tokens"] == 0:
            self._finish("length")

    def read(self, logits: np.ndarray, rows: range) -> Draw | None:
        return self.sampler.prepare(logits, rows.start)

    def take(self, token: int) -> None:
        """Add the next token, and see whether it ends the text."""
        if token in self._stop_ids:
            return self._finish("stop")
        self.sampler.accept(token)
        self.tokens.append(token)
        self.sequence.tokens.append(token)
        self.events += self._scanner.add(self._text.add(token))
        if self._scanner.stopped or (self.sampler.constraint and self.sampler.constraint.complete):
            return self._finish("stop")
        if len(self.tokens) == self._options["max_tokens"]:
            return self._finish("length")
        if len(self.sequence.tokens) > self._context:  # the context is full
            prompt = self._shorten and self._shorten(len(self.tokens))
            if not prompt:
                return self._finish("length")
            self.abandoned = self.sequence
            self.sequence = Sequence(prompt + self.tokens, salt=self.abandoned.salt)
            self.prompt_length = len(prompt)
            self.cached_tokens = None
        self.first_wanted = len(self.sequence.tokens) - 1

    def max_draft_tokens(self) -> int:
        if not self._speculate:
            return 0
        room, limit = self._context - len(self.sequence.tokens), self._options["max_tokens"]
        return room if limit is None else min(room, limit - len(self.tokens) - 1)

    def forced_tokens(self) -> list[int]:
        return self.sampler.constraint.forced_tokens() if self.sampler.constraint else []

    def _finish(self, reason: str) -> None:
        self.events += self._scanner.add(self._text.flush(), last=True)
        self.finish_reason = reason


class ScoredGeneration(Generation):
    """First notes how likely each token of the prompt was, from the second on."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._scored: list[Logprob] = []
        self.prompt_logprobs, self.first_wanted, self.finish_reason = self._scored, 0, None

    def read(self, logits: np.ndarray, rows: range) -> Draw | None:
        prompt_rows = 0 if self.tokens else self.prompt_length - 1 - self.first_wanted
        for row in rows[:prompt_rows]:
            self.first_wanted += 1
            self._scored.append(self.sampler.score(logits, row, self.sequence.tokens[self.first_wanted]))
        if rows := rows[prompt_rows:]:
            if self._options["max_tokens"] != 0:
                return super().read(logits, rows)
            self._finish("length")
        return None

    def max_draft_tokens(self) -> int:
        return super().max_draft_tokens() if self.tokens else 0
