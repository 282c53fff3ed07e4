"""A generation as its caller sees it while it runs."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..chat.scanner import Event, Kind
from ..progress import Progress
from ..sampling.logprobs import Logprob
from .completion import Completion, whole_calls
from .loop import Engine
from .request import Generation

if TYPE_CHECKING:
    from ..chat.request import ChatRequest


class Stream(Iterator[str]):
    """Text as it is generated. Closing or dropping the stream cancels the rest."""

    def __init__(
        self, engine: Engine, request: Generation, chat: ChatRequest | None = None, json_schema: Any = None
    ) -> None:
        self.engine, self.request, self._chat, self._json_schema = engine, request, chat, json_schema
        self._taken: list[Event] = []
        engine.submit(request)

    def __next__(self) -> str:
        while event := self._next_event():
            if event.kind == "text":
                return event.text
        raise StopIteration

    def events(self) -> Iterator[Event]:
        """The thinking and the tool calls as well as the text."""
        return iter(self._next_event, None)

    def _next_event(self) -> Event | None:
        request = self.request
        while not (request.finish_reason or request.events):
            self.engine.step_or_wait()
        if request.events:
            self._taken.append(request.events.popleft())
            return self._taken[-1]
        if request.error:
            raise request.error
        return None

    def ready(self) -> list[Event]:
        """What has come since the last event was taken. This neither computes nor waits."""
        waiting = self.request.events
        self._taken += (events := [waiting.popleft() for _ in range(len(waiting))])
        return events

    def prefill(self, progress: Progress) -> None:
        """Compute up to the first token, and report how much of the prompt has been read."""
        request = self.request
        while not (request.tokens or request.finish_reason):
            self.engine.step_or_wait()
            cached = request.cached_tokens or 0
            done = request.prompt_length if request.finish_reason else request.sequence.computed
            progress(
                "reading", max(min(done, request.prompt_length) - cached, 0), request.prompt_length - cached
            )

    def postpone(self, rounds: int) -> None:
        """For the n-th of a caller's streams: let n requests of each later caller go first."""
        self.engine.scheduler.postpone(self.request, rounds)

    def close(self) -> None:
        self.engine.scheduler.cancel(self.request)

    __del__ = close

    def result(self) -> Completion:
        """Waits for the end. After `close`, this is what had been generated."""
        for _ in self.events():
            pass
        request, calls = self.request, whole_calls(self._taken)
        return Completion(
            self.text,
            self.tokens,
            "tool_calls" if calls and request.finish_reason == "stop" else str(request.finish_reason),
            self.logprobs,
            request.prompt_length,
            min(request.cached_tokens or 0, request.prompt_length),
            self.dropped_messages,
            self.prompt_logprobs,
            self.reasoning,
            calls,
            self._chat.continued["content"] if self._chat and self._chat.continued else "",
            self._json_schema,
        )

    @property
    def text(self) -> str:
        """What it has yielded so far."""
        return self._so_far("text")

    @property
    def reasoning(self) -> str:
        return self._so_far("reasoning")

    def _so_far(self, kind: Kind) -> str:
        return "".join(event.text for event in self._taken if event.kind == kind)

    @property
    def tokens(self) -> list[int]:
        return list(self.request.tokens)

    @property
    def logprobs(self) -> list[Logprob] | None:
        return self.request.sampler.logprobs

    @property
    def prompt_logprobs(self) -> list[Logprob] | None:
        return self.request.prompt_logprobs

    @property
    def dropped_messages(self) -> int:
        return self._chat.conversation.dropped if self._chat else 0

    @property
    def finish_reason(self) -> str | None:
        return self.request.finish_reason
