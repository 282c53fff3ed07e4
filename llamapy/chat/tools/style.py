"""How a model writes a tool call. Its template shows that, so no family needs code of its own."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

from ...tokenizer import Tokenizer
from ...tokenizer.base import any_of
from ..template import ChatTemplate

_OFFERED, _CALLED, _SAID = "probe_offered", "probe_called", "probe_said"
_CALL = re.compile(rf'\{{\s*"name":\s*"{_CALLED}",\s*"(\w+)":\s*\{{\s*\}}[^{{}}]*\}}')


@dataclass(frozen=True)
class CallStyle:
    """OPENING {"name": ..., KEY: {...}} BETWEEN {"name": ..., KEY: {...}} CLOSING"""

    opening: str
    key: str
    between: str | None  # None if a reply may have only one call
    closing: str
    tokenizer: Tokenizer  # those parts may spell its control tokens, which a reply's text does not show

    @classmethod
    @lru_cache(maxsize=1)  # a server asks for each request
    def of(cls, template: ChatTemplate, tokenizer: Tokenizer) -> CallStyle | None:
        """None if the template leaves tools out, or writes a call as anything but one JSON object."""
        before, _, after = _render(template, {"content": _SAID}).partition(_SAID)
        one, two = (_render(template, {"content": "", "tool_calls": _calls(count)}) for count in (1, 2))
        if not (_OFFERED in before and one.startswith(before.rstrip()) and (call := _CALL.search(one))):
            return None
        opening = one[len(before.rstrip()) : call.start()].lstrip()
        ends = any_of([after, *map(tokenizer.spelling, template.end_of_turn)])
        closing = ends.split(one[call.end() :])[0].rstrip()
        parts = _CALL.split(two)  # before, key, between, key, after
        return cls(opening, call[1], parts[2] if len(parts) == 5 else None, closing, tokenizer)

    @cached_property
    def shown_opening(self) -> str:
        return self.tokenizer.control_pattern.sub("", self.opening).lstrip()

    @property
    def tag(self) -> str | None:
        """Text that starts a call and nothing else, such as `<tool_call>`."""
        return self.shown_opening.rstrip() if self.shown_opening.startswith("<") else None

    def head(self, name: str) -> str:
        """A call, up to its arguments."""
        return f'{{"name": {json.dumps(name)}, "{self.key}":'

    def triggers(self, names: Iterable[str]) -> list[str]:
        """Where free text has one of these, calls begin. Without a tag it takes a tool's name to tell."""
        if self.tag:
            return [self.tag]
        # Nothing has held the model to its format yet, so allow for the usual slips.
        slips = product(names, (" ", ""), ("", '"type": "function", '), ("arguments", "parameters", self.key))
        heads = {f'{{{kind}"name": "{name}", "{key}":'.replace(" ", gap) for name, gap, kind, key in slips}
        return sorted(self.shown_opening + head for head in heads)


def _calls(count: int) -> list[dict[str, Any]]:
    function = {"name": _CALLED, "arguments": {}}
    return [{"id": f"probe{number:04}", "type": "function", "function": function} for number in range(count)]


def _render(template: ChatTemplate, reply: dict[str, Any]) -> str:
    parameters = {"type": "object", "properties": {}}
    tool = {"type": "function", "function": {"name": _OFFERED, "description": "", "parameters": parameters}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", **reply}]
    return template.try_render(messages, {"tools": [tool], "add_generation_prompt": False})
