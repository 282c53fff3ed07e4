"""A generation that is done."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from ..chat.scanner import Event, joined
from ..errors import Error
from ..sampling.logprobs import Logprob
from ..system.nesting import parse_json


@dataclass(frozen=True)
class ToolCall:
    id: str = field(compare=False)  # random
    name: str
    arguments: dict[str, Any]


def whole_calls(events: Iterable[Event]) -> list[ToolCall]:
    """One that was cut short is left out."""
    calls = []
    for call, arguments in pairwise(joined(x for x in events if x.kind in ("call", "arguments"))):
        if call.kind == "call":
            with suppress(ValueError):
                calls.append(ToolCall(call.id, call.text, parse_json(arguments.text)))
    return calls


@dataclass(frozen=True)
class Completion:
    """The new part of a text."""

    text: str
    tokens: list[int]
    finish_reason: str  # "stop", "length" or "tool_calls"
    logprobs: list[Logprob] | None = None
    # `==` ignores these three counts, so that a result is equal whether or not the cache helped.
    prompt_tokens: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)  # prompt tokens that the prefix cache had
    dropped_messages: int = field(default=0, compare=False)  # old messages of a chat that did not fit
    prompt_logprobs: list[Logprob] | None = None  # from the prompt's second token on
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    continued: str = field(default="", compare=False, repr=False)  # the content that `text` goes on from
    json_schema: Any = field(default=None, compare=False, repr=False)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a chat's message, in the form that `transformers` takes too."""
        message: dict[str, Any] = {"role": "assistant", "content": self.continued + self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": x.id, "type": "function", "function": {"name": x.name, "arguments": x.arguments}}
                for x in self.tool_calls
            ]
        return message

    @cached_property
    def parsed(self) -> Any:
        """The value that a `json_schema` asked for, as an instance if that was a type."""
        if self.json_schema is None or self.tool_calls:
            return None
        if self.finish_reason != "stop":
            raise Error(f"the JSON was cut short after {len(self.tokens)} tokens; raise max_tokens")
        if isinstance(self.json_schema, Mapping):
            return json.loads(self.text)
        from ..sampling.python_types import parse_as

        return parse_as(self.json_schema, self.text)
