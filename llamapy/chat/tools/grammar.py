"""The grammar of a reply that may call tools. With it, every call is well formed and names a real tool."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ...errors import Error
from ...sampling.schema import json_rule
from ..special_tokens import Thinking
from .style import CallStyle

type Schema = Mapping[str, Any]


def reply_grammar(
    style: CallStyle,
    tools: Mapping[str, Schema],
    required: bool,
    parallel: bool,
    answer: Schema | None,
    thinking: Thinking | None = None,
) -> str:
    """`tools` has each name's arguments. A reply without a call fits `answer`, or else is free text.

    Free text may start with `thinking`, in which nothing begins a call.
    """

    def literal(text: str) -> str:
        parts = style.tokenizer.control_pattern.split(text)
        ids = style.tokenizer.control_tokens
        return " ".join(f"<[{ids[x]}]>" if index % 2 else _quoted(x) for index, x in enumerate(parts) if x)

    rules = {"TEXT": "/(?s:.*)/"}
    for number, schema in enumerate(tools.values()):
        rules[f"arguments_{number}"] = json_rule(schema)
        rules[f"tail_{number}"] = f'" " arguments_{number} "}}"'
    rules["call"] = _either(f"{_quoted(style.head(name))} tail_{i}" for i, name in enumerate(tools))
    rules["rest"] = literal(style.closing) or '""'
    if parallel and style.between:  # a newline after the closing must not commit it to another call
        endings = _either(map(literal, [style.closing, style.closing + "\n"] if style.closing else [""]))
        rules["rest"] = f"({literal(style.between)} call)* {endings}"
    calls = f"{literal(style.opening)} call rest"

    def calls_after(text: str) -> list[str]:
        """The ways in which the terminal of that name goes on into calls."""
        until = f"until_{text.lower()}"
        if style.tag:
            rules[f"{until}[lazy]"] = f"{text} {_quoted(style.tag)}"
            return [f"{until} {literal(style.opening.partition(style.tag)[2])} call rest"]
        for number, name in enumerate(tools):
            rules[f"{until}_{number}[lazy]"] = f"{text} {_either(map(_quoted, style.triggers([name])))}"
        ways = [f"{until}_{number} tail_{number} rest" for number in range(len(tools))]
        return ways + [f"{text}? {calls}"] * bool(style.tokenizer.control_pattern.match(style.opening))

    if required:
        starts = [calls]
    elif answer is not None:
        if not style.tag:
            remedy = "give either tools or a response format"
            raise Error(f"this model's tool calls look like JSON answers; {remedy}")
        rules["answer"], starts = json_rule(answer), ["answer", calls]
    else:
        starts = ["TEXT", *calls_after("TEXT")]
        if thinking:
            rules["reply"] = _either(starts)
            rules["BEGUN"] = "TEXT" if thinking.is_open else rf"/[ \t\r\n]*/ {_quoted(thinking.opening)} TEXT"
            rules["thought[lazy]"] = f"BEGUN {_quoted(thinking.closing)}"
            starts = ["TEXT", "thought reply"]
            if not thinking.is_open:
                rules["NOT_THINKING"] = "TEXT & ~BEGUN"
                starts += calls_after("NOT_THINKING")
            if thinking.closing in style.tokenizer.control_tokens:  # such tags are no text to the grammar
                opening = "" if thinking.is_open else literal(thinking.opening)
                starts.append(f"{opening} TEXT? ({literal(thinking.closing)} reply)?")
    return "\n".join(f"{name}: {rule}" for name, rule in {"start": _either(starts), **rules}.items())


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"
