"""The calls of a `Model` that generate: for a prompt or a chat, whole or streamed, plain or async."""

import inspect
from abc import ABC, abstractmethod
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import count
from numbers import Number
from typing import TYPE_CHECKING, Any, Unpack, overload

from .chat.conversation import Message
from .chat.options import CHAT_DEFAULTS, ChatOptions
from .engine.completion import Completion
from .engine.starting import Prompt, Starter
from .engine.stream import Stream
from .progress import Progress, no_progress
from .sampling.options import DEFAULTS, Options, by_name, checked_options

if TYPE_CHECKING:  # asyncio is slow to import
    from .engine.async_stream import AsyncStream

type Start = Callable[[], Stream]


def _showing[Method: Callable[..., Any]](
    kind: type, defaults: Mapping[str, Any]
) -> Callable[[Method], Method]:
    """`help` and notebooks read the signature at run time, so spell out the options there too."""
    options = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=hint.__origin__
        )
        for name, hint in kind.__annotations__.items()
    ]

    def show(method: Any) -> Any:
        given = inspect.signature(method, annotation_format=Format.FORWARDREF)
        method.__signature__ = given.replace(parameters=[*list(given.parameters.values())[:-1], *options])
        return method

    return show


_with_options, _with_chat_options = _showing(Options, DEFAULTS), _showing(ChatOptions, CHAT_DEFAULTS)


class Generating(ABC):
    """`*arguments` are the first options, in their order."""

    @property
    @abstractmethod
    def starter(self) -> Starter: ...

    @overload
    def generate(self, prompt: Prompt, *arguments: Any, **options: Unpack[Options]) -> Completion: ...
    @overload
    def generate(
        self,
        prompt: list[str] | list[list[int]] | list[Prompt],
        *arguments: Any,
        progress: Progress = ...,
        **options: Unpack[Options],
    ) -> list[Completion]: ...
    @_with_options
    def generate(
        self, prompt: Any, *arguments: Any, progress: Progress = no_progress, **options: Unpack[Options]
    ) -> Completion | list[Completion]:
        """Continue a prompt, or a list of prompts as one batch."""
        many = _are_prompts(prompt)
        done = _complete(self._continuations(prompt if many else [prompt], arguments, options), progress)
        return done if many else done[0]

    @_with_options
    def stream(self, prompt: Prompt, *arguments: Any, **options: Unpack[Options]) -> Stream:
        """The continuation, in strings that join to `generate`'s text."""
        (start,) = self._continuations([prompt], arguments, options)
        return start()

    @overload
    def chat(
        self, messages: Sequence[Message], *arguments: Any, **options: Unpack[ChatOptions]
    ) -> Completion: ...
    @overload
    def chat(
        self,
        messages: Sequence[Sequence[Message]],
        *arguments: Any,
        progress: Progress = ...,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]: ...
    @_with_chat_options
    def chat(
        self, messages: Any, *arguments: Any, progress: Progress = no_progress, **options: Unpack[ChatOptions]
    ) -> Completion | list[Completion]:
        """The assistant's next message, or that of each conversation in a list."""
        many = _are_conversations(messages)
        done = _complete(self._replies(messages if many else [messages], arguments, options), progress)
        return done if many else done[0]

    @_with_chat_options
    def stream_chat(
        self, messages: Sequence[Message], *arguments: Any, **options: Unpack[ChatOptions]
    ) -> Stream:
        """The answer, in strings that join to `chat`'s text. Its `events` have the rest too."""
        (start,) = self._replies([messages], arguments, options)
        return start()

    @overload
    async def agenerate(self, prompt: Prompt, *arguments: Any, **options: Unpack[Options]) -> Completion: ...
    @overload
    async def agenerate(
        self,
        prompt: list[str] | list[list[int]] | list[Prompt],
        *arguments: Any,
        progress: Progress = ...,
        **options: Unpack[Options],
    ) -> list[Completion]: ...
    @_with_options
    async def agenerate(
        self, prompt: Any, *arguments: Any, progress: Progress = no_progress, **options: Unpack[Options]
    ) -> Completion | list[Completion]:
        """`generate` under asyncio. Cancelling the task cancels the work."""
        many = _are_prompts(prompt)
        done = await _acomplete(
            self._continuations(prompt if many else [prompt], arguments, options), progress
        )
        return done if many else done[0]

    @_with_options
    def astream(self, prompt: Prompt, *arguments: Any, **options: Unpack[Options]) -> AsyncStream:
        """`stream` for `async for`."""
        (start,) = self._continuations([prompt], arguments, options)
        return _async_stream(start)

    @overload
    async def achat(
        self, messages: Sequence[Message], *arguments: Any, **options: Unpack[ChatOptions]
    ) -> Completion: ...
    @overload
    async def achat(
        self,
        messages: Sequence[Sequence[Message]],
        *arguments: Any,
        progress: Progress = ...,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]: ...
    @_with_chat_options
    async def achat(
        self, messages: Any, *arguments: Any, progress: Progress = no_progress, **options: Unpack[ChatOptions]
    ) -> Completion | list[Completion]:
        """`chat` under asyncio. Cancelling the task cancels the work."""
        many = _are_conversations(messages)
        done = await _acomplete(self._replies(messages if many else [messages], arguments, options), progress)
        return done if many else done[0]

    @_with_chat_options
    def astream_chat(
        self, messages: Sequence[Message], *arguments: Any, **options: Unpack[ChatOptions]
    ) -> AsyncStream:
        """`stream_chat` for `async for`."""
        (start,) = self._replies([messages], arguments, options)
        return _async_stream(start)

    def chat_tokens(
        self,
        messages: Sequence[Message],
        *variables: Any,
        drop_turns: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        """The ids that `chat` starts from. The `template_variables` may be given by position."""
        given = dict(zip(["template_variables"], variables, strict=False)) | options
        conversation = self.starter.chat(messages, self.starter.chat_options(given)).conversation
        return conversation.prompt() if drop_turns else conversation.whole_prompt()

    def _continuations(
        self, prompts: Sequence[Prompt], arguments: Sequence[Any], options: Options
    ) -> list[Start]:
        # Once for all prompts, since an iterator of stop strings can be read only once.
        checked = checked_options(by_name(arguments, options))
        return [partial(self.starter.continuation, prompt, checked) for prompt in prompts]

    def _replies(self, chats: Sequence[Any], arguments: Sequence[Any], options: ChatOptions) -> list[Start]:
        checked = self.starter.chat_options(by_name(arguments, options))
        return [partial(self.starter.reply, messages, checked) for messages in chats]


def _are_prompts(given: Any) -> bool:
    return isinstance(given, list | tuple) and not (given and isinstance(given[0], Number))


def _are_conversations(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], list | tuple)


def _start_all(starts: list[Start]) -> list[Stream]:
    """Before any is read, so that they share batches. An error cancels the rest."""
    with ExitStack() as stack:
        streams = [stack.enter_context(closing(start())) for start in starts]
        for number, stream in enumerate(streams):
            stream.postpone(number)
        stack.pop_all()
    return streams


@contextmanager
def _collecting(streams: list[Stream], progress: Progress) -> Iterator[Callable[[Completion], Completion]]:
    """Counts the results. However it ends, no stream is left running."""
    numbers = count(1)

    def counted(done: Completion) -> Completion:
        progress("generating", next(numbers), len(streams))
        return done

    try:
        yield counted
    finally:
        for stream in streams:
            stream.close()


def _complete(starts: list[Start], progress: Progress) -> list[Completion]:
    with _collecting(streams := _start_all(starts), progress) as counted:
        return [counted(stream.result()) for stream in streams]


async def _acomplete(starts: list[Start], progress: Progress) -> list[Completion]:
    import asyncio

    from .engine.async_stream import completed

    with _collecting(streams := await asyncio.to_thread(_start_all, starts), progress) as counted:
        return [counted(await completed(stream)) for stream in streams]


def _async_stream(start: Start) -> AsyncStream:
    from .engine.async_stream import AsyncStream

    return AsyncStream(start)
