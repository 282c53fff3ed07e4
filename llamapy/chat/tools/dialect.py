"""What one template does with tools, calls and results, and making up for what it leaves out."""

import json
from functools import lru_cache
from itertools import groupby, product
from typing import Any

from ..template import HI, ChatTemplate
from .learning import ARGUMENTS, CALLED, IDS, SAID, learn_syntax
from .notations import Json
from .syntax import CallSyntax

type Message = dict[str, Any]

_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
HERMES = CallSyntax(
    (f"<tool_call>\n{_NAME}",), (_ARGUMENTS,), f"}}\n</tool_call>\n<tool_call>\n{_NAME}", "}\n</tool_call>"
)
GRANITE = CallSyntax((f"<|tool_call|>[{_NAME}", f"<tool_call>[{_NAME}"), (_ARGUMENTS,), f"}}, {_NAME}", "}]")
GENERIC = HERMES._replace(openings=(*HERMES.openings, _NAME))  # a model that is new to it may omit the tag
# For templates that ask for calls by their tag, but leave it to the caller to write them.
_ASKED_FOR = {"<|tool_call|>": GRANITE, "<tool_call>": HERMES}

INSTRUCTIONS = """You have these tools:
{tools}

To use a tool, reply in this form, and wait for its result:
{example}

Otherwise, just answer."""

_OFFERED = "probe_offered"
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key"}}}
_TOOLS = [{"type": "function", "function": {"name": _OFFERED, "description": "", "parameters": _PARAMETERS}}]


@lru_cache(maxsize=1)  # a server asks for each request
def dialect_of(template: ChatTemplate) -> Dialect:
    return Dialect(template)


class Dialect:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        said = self._render({"role": "assistant", "content": SAID})
        self._lists_tools = _OFFERED in said
        learned = self._learn(said)
        asked_for = next((syntax for tag, syntax in _ASKED_FOR.items() if tag in said), None)
        # Without the template's list of tools it takes our instructions, whose example has JSON.
        self._writes_calls = bool(learned and (self._lists_tools or learned.notation == Json()))
        self._lists_tools &= bool(learned or asked_for)
        self.syntax = (self._writes_calls and learned) or (self._lists_tools and asked_for) or GENERIC

        call, result = self._call_message(self._probe(1)), {"role": "tool", "content": SAID}
        # SmolLM3 learned to call tools only with results in tags, which its template leaves to the caller.
        # If it thinks about a result, it mostly ends by making the same call again.
        self.answers_at_once = self.syntax is HERMES
        knows_results = self.syntax is not GENERIC or '"tool"' in template.source.replace("'", '"')
        shows_results = SAID in self._render(call, result | {"tool_call_id": IDS[0]})
        self._writes_results = knows_results and shows_results and self.syntax is not HERMES
        self._has_system = SAID in template.try_render([{"role": "system", "content": SAID}, HI], {})
        beside = {"content": SAID}, {"content": SAID, "reasoning_content": "Hm"}
        self._text_beside_calls = [CALLED in self._render(call | more) for more in beside]

    def adapted(
        self, messages: list[Message], tools: list[Any] | None
    ) -> tuple[list[Message], dict[str, Any]]:
        """Messages and variables with which the prompt has the tools, each call and each result."""
        adapted: list[Message] = []
        for are_results, group in groupby(
            messages, lambda x: x["role"] == "tool" and not self._writes_results
        ):
            if are_results:  # as one message, since many templates want the roles to alternate
                adapted.append({"role": "user", "content": "\n".join(_tagged(x["content"]) for x in group)})
            else:
                adapted += [self._with_calls(x) if x.get("tool_calls") else x for x in group]
        if not tools or self._lists_tools:
            return adapted, {"tools": tools} if tools else {}

        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.syntax.write([{"name": "tool_name", "arguments": {"argument_name": "value"}}])
        instructions, (first, *rest) = INSTRUCTIONS.format(tools=listed, example=example), adapted
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest], {}
        if self._has_system:
            return [{"role": "system", "content": instructions}, *adapted], {}
        return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest], {}

    def _with_calls(self, message: Message) -> Message:
        if self._writes_calls and not self._text_beside_calls[bool(message.get("reasoning_content"))]:
            message = message | {"content": ""}  # or the template would refuse the calls, or drop them
        return self._call_message(message)

    def _call_message(self, message: Message) -> Message:
        calls, text = message["tool_calls"], message.get("content") or ""
        if not self._writes_calls:
            written = self.syntax.write(call["function"] for call in calls)
            others = {key: value for key, value in message.items() if key != "tool_calls"}
            return others | {"content": f"{text}\n{written}" if text else written}
        if self._arguments_as_text:
            as_text = (json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls)
            calls = [
                x | {"function": x["function"] | {"arguments": y}}
                for x, y in zip(calls, as_text, strict=True)
            ]
        return message | {"content": text or self._no_content, "tool_calls": calls}

    def _learn(self, said: str) -> CallSyntax | None:
        """Templates differ in the form of message that they take, so this tries each, and keeps to it."""
        self._writes_calls = True
        for self._arguments_as_text, self._no_content in product((False, True), ("", None)):
            one, two = (self._render(self._call_message(self._probe(count))) for count in (1, 2))
            if syntax := learn_syntax(said, one, two, self._template.end_spellings):
                return syntax
        return None

    @staticmethod
    def _probe(count: int) -> Message:
        function = {"name": CALLED, "arguments": ARGUMENTS}
        calls = [{"id": one, "type": "function", "function": function} for one in IDS[:count]]
        return {"role": "assistant", "tool_calls": calls}

    def _render(self, *messages: Message) -> str:
        return self._template.try_render([HI, *messages], {"tools": _TOOLS, "add_generation_prompt": False})


def _tagged(result: str) -> str:
    return result if result.startswith("<tool_response>") else f"<tool_response>\n{result}\n</tool_response>"
