"""A conversation, and fitting it into the context."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from itertools import takewhile
from typing import Any

from ..errors import Error, PromptTooLong
from ..progress import notice
from ..system.nesting import parse_json

type Message = Mapping[str, Any]
type Encoder = Callable[[list[Message]], list[int] | None]  # None: far too long to be worth tokenising

REFILL = 0.75  # dropping turns means recomputing, so it leaves this much of the context in use at most


def checked_messages(messages: Any) -> list[Message]:
    """Content that is given as a list of text parts becomes one string."""
    if not (isinstance(messages, list | tuple) and messages):
        raise Error("messages must be a list, and not empty")
    checked: list[Message] = []
    for number, message in enumerate(messages, 1):
        match message:
            case {"role": str(), "content": list(parts)} if all(map(_is_text, parts)):
                checked.append({**message, "content": "".join(part["text"] for part in parts)})
            case {"role": str(), "content": str()} | {"role": "assistant", "tool_calls": [_, *_]}:
                checked.append(message)
            case _:
                raise Error(f"message {number} must have a 'role', and text as its 'content'")
    return checked


def with_plain_calls(message: Message) -> Message:
    """Each call in the form that templates know, with its arguments as values and not as JSON text."""
    if not message.get("tool_calls"):
        return {key: value for key, value in message.items() if key != "tool_calls"}
    calls, given = [], message["tool_calls"]
    for call in given if isinstance(given, list | tuple) else [given]:
        match call:
            case {"function": {"name": str()}}:
                function = call["function"]
            case {"name": str() as name}:
                function = {"name": name, "arguments": call.get("arguments")}
            case _:
                raise Error(
                    "a message's tool_calls must be a list, each with a function's name and arguments"
                )
        arguments = function.get("arguments") or {}
        with suppress(ValueError):  # a call that was cut short stays as it is
            arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
        calls.append({"type": "function", **call, "function": {**function, "arguments": arguments}})
    return {**message, "tool_calls": calls}


def _is_text(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def without_oldest(messages: list[Message], count: int) -> list[Message]:
    """The system prompt stays."""
    kept = _system_length(messages)
    return messages[:kept] + messages[kept + count :]


def _system_length(messages: list[Message]) -> int:
    return len(list(takewhile(lambda message: message["role"] in ("system", "developer"), messages)))


def _turn_starts(messages: list[Message]) -> list[int]:
    """How many messages could be dropped: a turn starts with one from the user."""
    turns = messages[_system_length(messages) :]
    return [index for index, message in enumerate(turns) if message["role"] == "user" and index]


def count_dropped(messages: list[Message], tokens: list[int], encode: Encoder) -> int:
    """`tokens` are the last message and its prompt. How many messages did that leave out? 0 if unknown."""
    *earlier, reply = messages
    prompt = cache(lambda dropped: encode(without_oldest(earlier, dropped)) or [])
    cuts, shortest = [0, *_turn_starts(earlier)], len(tokens) - len(str(reply).encode())
    for cut in cuts[bisect_left(cuts, True, key=lambda cut: 0 < len(prompt(cut)) <= len(tokens)) :]:
        if tokens[: len(prompt(cut))] == prompt(cut):
            return cut
        if len(prompt(cut)) < shortest:
            break
    return 0


class Conversation:
    def __init__(self, messages: list[Message], encode: Encoder, context: int) -> None:
        self._messages, self._context = messages, context
        self._encode = cache(lambda dropped: encode(without_oldest(messages, dropped)))
        self.dropped = 0  # messages

    def prompt(self) -> list[int]:
        if self._length(0) <= self._context:
            return list(self._encode(0) or ())
        if shorter := self.shorten(0):
            return shorter
        shortest = self._encode(max(self._cuts(), default=0))
        raise PromptTooLong(
            f"even without earlier turns, the prompt has {len(shortest) if shortest else 'far more'} tokens,"
            f" but the context holds {self._context}; shorten the message"
        )

    def whole_prompt(self) -> list[int]:
        """With every turn."""
        tokens = self._encode(0)
        if tokens is None or len(tokens) > self._context:
            raise PromptTooLong(
                f"the messages have {len(tokens) if tokens else 'far more'} tokens,"
                f" but the context holds {self._context}; leave some out"
            )
        return tokens

    def shorten(self, reply_length: int) -> list[int] | None:
        """Drop the oldest turns to make room for a reply. Returns the new prompt, if that can be done."""
        cuts, room = self._cuts(), REFILL * self._context - reply_length
        if not cuts or self._length(cuts[-1]) + reply_length > self._context:
            return None
        self.dropped = cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda c: self._length(c) <= room)]
        notice(f"the context ({self._context} tokens) is full: dropped the {self.dropped} oldest messages")
        return list(self._encode(self.dropped) or ())

    def _cuts(self) -> list[int]:
        return [cut for cut in _turn_starts(self._messages) if cut > self.dropped]

    def _length(self, dropped: int) -> int:
        tokens = self._encode(dropped)
        return self._context + 1 if tokens is None else len(tokens)
