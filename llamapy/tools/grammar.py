"""The grammar of a reply that may call tools. With it, every call is well formed and names a real tool."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import Error
from ..schema import json_rule
from .style import CallStyle

type Schema = Mapping[str, Any]


def reply_grammar(
    style: CallStyle, tools: Mapping[str, Schema], required: bool, parallel: bool, answer: Schema | None
) -> str:
    """`tools` has each name's arguments. A reply without a call fits `answer`, or else is free text."""

    def literal(text: str) -> str:
        parts = style.tokenizer.control_pattern.split(text)
        return " ".join(
            f"<[{style.tokenizer.control_tokens[part]}]>" if index % 2 else _quoted(part)
            for index, part in enumerate(parts)
            if part
        )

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

    if required:
        starts = [calls]
    elif answer is not None:
        if not style.tag:
            raise Error(
                "this model's tool calls look like JSON answers; give either tools or a response format"
            )
        rules["answer"], starts = json_rule(answer), ["answer", calls]
    elif style.tag:
        rules["until_tag[lazy]"] = f"TEXT {_quoted(style.tag)}"
        starts = ["TEXT", f"until_tag {literal(style.opening.partition(style.tag)[2])} call rest"]
    else:
        starts = ["TEXT"]
        for number, name in enumerate(tools):
            rules[f"until_{number}[lazy]"] = f"TEXT {_either(map(_quoted, style.triggers([name])))}"
            starts.append(f"until_{number} tail_{number} rest")
        if style.tokenizer.control_pattern.match(style.opening):
            starts.append(f"TEXT? {calls}")
    return "\n".join(f"{name}: {rule}" for name, rule in {"start": _either(starts), **rules}.items())


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"
