"""A generation as its caller sees it: while it runs, and when it is done."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..chat.conversation import Conversation
from ..sampling.logprobs import Logprob
from .loop import Engine
from .request import Generation


@dataclass(frozen=True)
class Completion:
    """The new part of a text."""

    text: str
    tokens: list[int]
    finish_reason: str  # "stop" or "length"
    logprobs: list[Logprob] | None = None
    # `==` ignores these three counts, so that a result is equal whether or not the cache helped.
    prompt_tokens: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)  # prompt tokens that the prefix cache had
    dropped_messages: int = field(default=0, compare=False)  # old messages of a chat that did not fit
    prompt_logprobs: list[Logprob] | None = None  # from the prompt's second token on


class Stream(Iterator[str]):
    """Text as it is generated. Closing or dropping the stream cancels the rest."""

    def __init__(self, engine: Engine, request: Generation, conversation: Conversation | None = None) -> None:
        self._engine, self._request, self._conversation = engine, request, conversation
        self._taken: list[str] = []
        engine.submit(request)

    def __next__(self) -> str:
        request = self._request
        while not request.finish_reason or request.pieces:
            if not request.pieces:
                self._engine.step_or_wait()
            elif piece := request.pieces.popleft():
                self._taken.append(piece)
                return piece
        if request.error:
            raise request.error
        raise StopIteration

    def ready(self) -> str:
        """The text that has come since the last was taken. This neither computes nor waits."""
        pieces = self._request.pieces
        if text := "".join([pieces.popleft() for _ in range(len(pieces))]):
            self._taken.append(text)
        return text

    def postpone(self, rounds: int) -> None:
        """For the n-th of a caller's streams: let n requests of each later caller go first."""
        self._engine.scheduler.postpone(self._request, rounds)

    def close(self) -> None:
        self._engine.scheduler.cancel(self._request)

    __del__ = close

    def result(self) -> Completion:
        """Waits for the end. After `close`, this is what had been generated."""
        for _ in self:
            pass
        request = self._request
        made = self.text, self.tokens, str(request.finish_reason), self.logprobs
        cached = min(request.cached_tokens or 0, request.prompt_length)
        return Completion(*made, request.prompt_length, cached, self.dropped_messages, self.prompt_logprobs)

    @property
    def text(self) -> str:
        """What it has yielded so far."""
        return "".join(self._taken)

    @property
    def tokens(self) -> list[int]:
        return list(self._request.tokens)

    @property
    def logprobs(self) -> list[Logprob] | None:
        return self._request.sampler.logprobs

    @property
    def prompt_logprobs(self) -> list[Logprob] | None:
        return self._request.prompt_logprobs

    @property
    def dropped_messages(self) -> int:
        return self._conversation.dropped if self._conversation else 0

    @property
    def finish_reason(self) -> str | None:
        return self._request.finish_reason
