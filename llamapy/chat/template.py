"""From chat messages to token ids, by the model's own Jinja template, as `transformers` renders it."""

import re
import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ..errors import Error
from ..system.isolation import Failed, call_isolated
from ..system.nesting import TooDeep, check_nesting
from ..tokenizer import Tokenizer
from .special_tokens import without_thinking

_REASONING = "reasoning_content", "thinking", "reasoning"  # a message's key for the same thing

# What run.c writes in its chat mode.
LLAMA_2 = """
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- for message in messages[1 if messages[0].role == 'system' else 0:] %}
    {%- if message.role == 'user' %}
        {{- bos_token + '[INST] ' }}
        {{- '<<SYS>>\\n' + system + '\\n<</SYS>>\\n\\n' if system and loop.first }}
        {{- message.content + ' [/INST]' }}
    {%- elif message.role == 'assistant' %}
        {{- ' ' + message.content + eos_token }}
    {%- else %}
        {{- raise_exception('only the first message may be from another than user or assistant') }}
    {%- endif %}
{%- endfor %}"""


class ChatTemplate:
    def __init__(self, source: Any, tokenizer: Tokenizer) -> None:
        """`source` is a template, or a list of named ones."""
        self._tokenizer = tokenizer
        try:
            listed = [{"name": "default", "template": source}] if isinstance(source, str) else source
            named = {entry["name"]: entry["template"] for entry in listed}
            self._plain, self._with_tools = named["default"], named.get("tool_use", named["default"])
            for text in {self._plain, self._with_tools}:
                call_isolated("chat.sandbox", "check", text)
        except (KeyError, TypeError, Failed) as error:
            raise Error(f"the model's chat template is damaged ({error})") from None

        # While the template runs, a control token that a message spells is replaced by a number. No one can
        # guess it, and no filter changes it.
        self._mark = mark = str(secrets.randbits(80)).zfill(25)
        self._marked = re.compile(rf"{mark}(\d+?){mark}")
        self._control = tokenizer.control_pattern

    def render(self, messages: list[Any], variables: Mapping[str, Any]) -> str:
        tokenizer = self._tokenizer
        ends = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        named = {name: tokenizer.spelling(token) for name, token in ends.items() if token is not None}
        context = _without_nulls(named | tokenizer.named_tokens)
        context |= {"add_generation_prompt": True, "tools": None, "documents": None, **variables}
        context["messages"] = list(map(_as_templates_expect, messages))
        source = self._plain if context["tools"] is None else self._with_tools
        try:
            return call_isolated("chat.sandbox", "render", source, context)
        except Failed as error:
            raise Error(f"the chat template refuses these messages: {error}") from None

    def try_render(self, messages: list[Any], variables: Mapping[str, Any]) -> str:
        """For finding out what a template does. Empty if it refuses."""
        try:
            return self.render(messages, variables)
        except Error:
            return ""

    def encode(self, messages: list[Any], variables: Mapping[str, Any], limit: int) -> list[int] | None:
        """None if there are far more than `limit` tokens. The template writes BOS, if there is one."""
        try:
            check_nesting([messages, variables])
        except TooDeep as error:
            raise Error(f"the messages are {error}") from None
        messages, given = self._hidden(list(map(without_thinking, messages))), self._hidden(variables)
        text = self.render(messages, given)
        for name in "tools", "documents":  # or the model would answer without them, and no one know why
            if given.get(name) and self.try_render(messages, given | {name: None}) == text:
                raise Error(f"this model's chat template ignores `{name}`; describe them in a message")
        tokenizer, control = self._tokenizer, self._tokenizer.control_tokens
        if tokenizer.far_exceeds(self._marked.sub("?", text), limit):
            return None

        # Encode in as few pieces as can be: how a tokenizer treats text may depend on the tokens around it.
        tokens, pending = list[int](), ""
        for index, part in enumerate(self._control.split(text)):
            if index % 2 and not tokenizer.reads_control_tokens:
                tokens += [*tokenizer.encode(pending), control[part]]
                pending = ""
            elif self._mark in part:
                typed = self._marked.sub(lambda match: tokenizer.spelling(int(match[1])), part)
                tokens += tokenizer.encode(pending) + tokenizer.encode_plain(typed)
                pending = ""
            else:
                pending += part
        return tokens + tokenizer.encode(pending)

    @cached_property
    def end_of_turn(self) -> set[int]:
        """The control token that the template writes after a reply. Not every model's settings list it."""
        turn = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": self._mark}]
        text = self.try_render(turn, {"add_generation_prompt": False})
        end = self._control.match(text.partition(self._mark)[2].lstrip())
        if not end or (end[0] == "<|end|>" and self._tokenizer.has_channels):
            return set()
        return {self._tokenizer.control_tokens[end[0]]}

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, str):
            ids = self._tokenizer.control_tokens
            return self._control.sub(lambda match: f"{self._mark}{ids[match[0]]}{self._mark}", value)
        if isinstance(value, Mapping):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hidden(item) for item in value]
        for kind in bool, int, float:
            if isinstance(value, kind):
                return kind(value)  # which an enum is not yet
        if value is not None:
            raise Error(f"messages may hold only what JSON can, and not a {type(value).__name__}")
        return None


def _as_templates_expect(message: Mapping[str, Any]) -> dict[str, Any]:
    """They test whether a key is there, and differ in their names for a reply's thinking."""
    given = _without_nulls(message)
    if keys := [key for key in _REASONING if key in given]:
        return {"thinking": given[keys[0]], **given, "reasoning_content": given[keys[0]]}
    return given


def _without_nulls(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}
