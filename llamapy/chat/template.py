"""From chat messages to token ids, by the model's own Jinja template, as `transformers` renders it."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from ..errors import Error
from ..system.isolation import Failed, call_isolated
from ..system.nesting import TooDeep, check_nesting
from ..tokenizer import Tokenizer
from .thinking import GRANITE, Thinking, ThinkingTags, tags_of

HI = {"role": "user", "content": "Hi"}  # for finding out what a template does
_REASONING = "reasoning_content", "thinking", "reasoning"  # a message's key for the same thing


class ChatTemplate:
    def __init__(self, source: Any, tokenizer: Tokenizer, stop_ids: Collection[int] = ()) -> None:
        """`source` is a template, or a list of named ones. `stop_ids` end any text of the model."""
        self.tokenizer, self._stop_ids = tokenizer, frozenset(stop_ids)
        try:
            listed = [{"name": "default", "template": source}] if isinstance(source, str) else source
            named = {entry["name"]: entry["template"] for entry in listed}
            self.source, self._with_tools = named["default"], named.get("tool_use", named["default"])
            for text in {self.source, self._with_tools}:
                call_isolated("chat.sandbox", "check", text)
        except (KeyError, TypeError, Failed) as error:
            raise Error(f"the model's chat template is damaged ({error})") from None

        # While the template runs, a control token that a message spells is replaced by a number. No one can
        # guess it, and no filter changes it.
        self._mark = mark = str(secrets.randbits(80)).zfill(25)
        self._marked = re.compile(rf"{mark}(\d+?){mark}")
        self._control = tokenizer.control_pattern

    def render(self, messages: list[Any], variables: Mapping[str, Any]) -> str:
        tokenizer = self.tokenizer
        ends = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        named = {name: tokenizer.spelling(token) for name, token in ends.items() if token is not None}
        context = _without_nulls(named | tokenizer.named_tokens)
        context |= {"add_generation_prompt": True, "tools": None, "documents": None, **variables}
        context["messages"] = list(map(_as_templates_expect, messages))
        source = self.source if context["tools"] is None else self._with_tools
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

    def render_unfinished(self, messages: list[Any], variables: Mapping[str, Any]) -> str:
        """Up to the end of the last message's content."""
        *earlier, last = messages
        marked = [*earlier, {**last, "content": f"{last['content']}{self._mark}end "}]
        text, found, after = self.render(marked, {**variables, "add_generation_prompt": False}).partition(
            f"{self._mark}end"
        )
        if not found:
            raise Error("the chat template leaves out the last message, so it cannot be continued")
        return text if after.startswith(" ") else text.rstrip()  # the template trims what it writes

    def tokens(self, text: str, limit: int) -> list[int] | None:
        """Of a rendered prompt, which has BOS if there is one. None if there are far more than `limit`."""
        tokenizer, control = self.tokenizer, self.tokenizer.control_tokens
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
    def _after_reply(self) -> str:
        turn = [HI, {"role": "assistant", "content": self._mark}]
        return self.try_render(turn, {"add_generation_prompt": False}).partition(self._mark)[2].lstrip()

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """With the control token that the template writes after a reply. Not every model's files list it."""
        end = self._control.match(self._after_reply)
        if not end or self.thinking_tags.closing.startswith(end[0]):
            return self._stop_ids
        return self._stop_ids | {self.tokenizer.control_tokens[end[0]]}

    @cached_property
    def stop_strings(self) -> list[str]:
        """An end of turn that the vocabulary lacks, as when the template is not the model's own."""
        end = re.match(r"<\|\w+\|>", self._after_reply)
        return [end[0]] if end and end[0] not in self.tokenizer.control_tokens else []

    @property
    def end_spellings(self) -> list[str]:
        return [*map(self.tokenizer.spelling, self.stop_ids), *self.stop_strings]

    @cached_property
    def thinking_tags(self) -> ThinkingTags:
        return tags_of(self.source, self.tokenizer)

    @cached_property
    def always_thinks(self) -> bool:
        """The template knows of thinking, but has no switch for it."""
        if self.thinking_tags.opening not in self.source:
            return False
        return len({self.try_render([HI], thinking_switch(on)) for on in (False, True)}) == 1

    def thinking_after(self, prompt: Sequence[int], variables: Mapping[str, Any]) -> Thinking:
        tokenizer, tags = self.tokenizer, self.thinking_tags
        if variables.get("thinking") and "<response></response>" in self.source:
            tags = GRANITE
        spelled = (tokenizer.piece(token) or tokenizer.spelling(token).encode() for token in prompt[-48:])
        end = b"".join(spelled).decode(errors="replace").rstrip()
        if end.endswith(tags.opening):
            return Thinking(tags, is_open=True, is_expected=True)
        asked = variables.get("enable_thinking", variables.get("thinking"))
        able = tags.in_vocabulary(tokenizer) or (bool(asked) and tags.opening in self.source)
        return Thinking(tags, is_expected=able and asked is not False and not tags.is_skipped(end))

    def hidden(self, value: Any) -> Any:
        """A copy of what a caller gave, in which control tokens will stay text."""
        try:
            check_nesting(value)
        except TooDeep as error:
            raise Error(f"the messages are {error}") from None
        return self._hidden(value)

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, str):
            ids = self.tokenizer.control_tokens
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


def thinking_switch(on: bool) -> dict[str, bool]:
    """Templates have two names for it."""
    return {"enable_thinking": on, "thinking": on}


def _as_templates_expect(message: Mapping[str, Any]) -> dict[str, Any]:
    """They test whether a key is there, and differ in their names for a reply's thinking."""
    given = {key: value for key, value in message.items() if value is not None or key == "content"}
    if keys := [key for key in _REASONING if key in given]:
        return {"thinking": given[keys[0]], **given, "reasoning_content": given[keys[0]]}
    return given


def _without_nulls(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}
