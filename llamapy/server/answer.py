"""What the two kinds of completion share: starting the choices, and the envelope around them."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from xxhash import xxh3_64_intdigest

from ..api import Model
from ..engine.completion import Completion
from ..engine.stream import Stream
from ..tokenizer import Tokenizer
from .bodies import GenerationBody
from .job import Update

type Json = dict[str, Any]

MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Answer(ABC):
    """A reply that is not streamed is made by the same code, from one update for each choice."""

    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # what it calls itself: whole, and as a chunk

    def __init__(
        self, model: Model, name: str, body: GenerationBody, prompts: int, alternatives: int | None
    ) -> None:
        self._model, self._n, self._seed = model, body.n, body.seed
        self.size, self.streaming = prompts * body.n, body.stream
        self.logprobs_per_token = 0 if alternatives is None else 1 + alternatives
        self.wants_usage = body.stream_options.include_usage or not body.stream
        self._done: dict[int, Completion] = {}
        identity, kind = self.id_prefix + secrets.token_hex(12), self.objects[body.stream]
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": name}

    @abstractmethod
    def streams(self) -> Iterator[Stream]:
        """In the order of the choices. This tokenises and compiles, so it is not for the event loop."""

    @abstractmethod
    def _choice(self, update: Update) -> Json: ...

    def openings(self) -> list[Json]:
        """The choices of the chunks that start a stream."""
        return []

    @property
    def finished(self) -> bool:
        return len(self._done) == self.size

    def choice(self, update: Update) -> Json:
        if update.done:
            self._done[update.choice] = update.done
        return {"index": update.choice, **self._choice(update)}

    def envelope(self, choices: list[Json], last: bool = False) -> Json:
        usage = {"usage": self._usage() if last else None} if self.wants_usage else {}
        return {**self._head, "choices": choices, **usage}

    def _seeds(self) -> list[int | None]:
        """The first choice gets what Python would. Were the others `seed + i`, requests would share them."""
        if self._seed is None:
            return [None] * self._n
        return [self._seed, *(xxh3_64_intdigest(b"%d %d" % (self._seed, i)) for i in range(1, self._n))]

    def _usage(self) -> Json:
        firsts = [done for index, done in self._done.items() if index % self._n == 0]  # a prompt counts once
        prompt = sum(done.prompt_tokens for done in firsts)
        new = sum(len(done.tokens) for done in self._done.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in firsts)},
        }


def token_label(tokenizer: Tokenizer, token: int) -> str:
    """A control token is spelled out, and part of a character is written as OpenAI does."""
    piece = tokenizer.piece(token)
    try:
        return piece.decode() or tokenizer.spelling(token)
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
