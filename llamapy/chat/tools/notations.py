"""The three ways in which models write a call's arguments. Each has a rule, and a reader that gives JSON.

What a notation cannot express, such as a string with a pattern, is written as JSON inside it.
"""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from ...errors import Error
from ...sampling.grammar import Grammar, either, literal
from ...sampling.schema import json_rule
from ...system.nesting import parse_json
from ..scanner import Markers, Reading, Scanner
from .offer import Tool
from .values import PYTHON_CONSTANTS, Parts, argument, is_text, members, read_text, read_value, text_rule

type Notation = Json | Tagged | Quoted

ANY_OBJECT = {"type": "object"}
_NULL = {"type": "null"}
_KEY = r'[^\]\[{},:"<>\s][^\]\[{},:"<>\r\n]*'  # that needs no quotes


class Json(NamedTuple):
    """{"city": "Rome", "days": 2}"""

    tags: tuple[str, ...] = ()

    def rule(self, grammar: Grammar, tool: Tool) -> str:
        return grammar.rule(json_rule(tool.parameters if tool.strict else ANY_OBJECT))

    def read(self, source: Scanner, tool: Tool) -> Reading[None]:
        return read_value(source)


class Tagged(NamedTuple):
    """<parameter=city>Rome</parameter><parameter=days>2</parameter>. Only the schema tells 2 from "2"."""

    before_key: str
    after_key: str
    before_end: str  # white space
    end: str
    after_end: str  # white space

    @property
    def tags(self) -> tuple[str, ...]:
        return self

    def rule(self, grammar: Grammar, tool: Tool) -> str:
        def parameter(key: str, value: str) -> str:
            return f"({literal(self.before_key)} {key} {value} {literal(self.after_end)})"

        parts = Parts(tool.parameters if tool.strict else ANY_OBJECT)
        root, *others = parts.branches(parts.root)
        if others or (listed := members(root)) is None:
            raise Error(f"for this model, the schema of {tool.function['name']} must list its properties")
        if not listed and root.get("additionalProperties", True) in (True, {}):
            key = grammar.terminal(f"/{_KEY}/ {literal(self.after_key)}")
            return grammar.rule(parameter(key, text_rule(grammar, {}, self.end)) + "*")
        rules = [
            parameter(literal(key + self.after_key), self._value(grammar, parts, part)) + "?" * (not required)
            for key, (part, required) in listed.items()
        ]
        return grammar.rule(" ".join(rules) or '""')

    def _value(self, grammar: Grammar, parts: Parts, part: Any) -> str:
        branches, end = parts.branches(part), self.before_end + self.end
        if {} in branches:
            return text_rule(grammar, {}, self.end)
        constants = ["None"] * (_NULL in branches) + ["True", "False"] * ({"type": "boolean"} in branches)
        if _is_bare(branches, strict=True):
            branches += [{"enum": ["null", *constants]}] * (_NULL in branches)
            return either(text_rule(grammar, x, self.end, self.before_end) for x in branches if x != _NULL)
        return f"{either([parts.json(grammar, part), *map(literal, constants)])} {literal(end)}"

    def read(self, source: Scanner, tool: Tool) -> Reading[None]:
        parts, before_key = Parts(ANY_OBJECT), Markers([self.before_key])
        with suppress(Error):  # unless the tool is strict, its schema is only a hint, and may be faulty
            parts = Parts(tool.parameters)
        root = parts.branches(parts.root)[0]
        schemas = {key: part for key, (part, _) in (members(root) or {}).items()}
        key_pattern, separator = re.compile(f"(?s)(.*?){re.escape(self.after_key)}"), ""
        yield argument("{")
        while (yield from source.skip(before_key)):
            key = (yield from source.find(key_pattern))[1]
            yield argument(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            yield from self._read_value(source, parts.branches(schemas.get(key, True)), tool.strict)
            yield from source.skip(Markers([self.after_end]))
            separator = ", "
        if not source.ended:  # or more parameters were to come
            yield argument("}")

    def _read_value(self, source: Scanner, branches: list[Any], strict: bool) -> Reading[None]:
        ends = self.before_end + self.end, self.end
        rest = re.compile(f"(?s)\\A(.*?)(?:{'|'.join(map(re.escape, ends))})")
        if _is_bare(branches, strict):
            nulls = Markers(word + end for word in ("null", "None") for end in ends if _NULL in branches)
            if (yield from source.skip(nulls)):
                yield argument("null")
            else:
                yield from read_text(source, Markers(ends))
        elif strict and {} not in branches:
            yield from read_value(source)
            yield from source.find(rest)
        else:
            yield argument(_guessed((yield from source.find(rest))[1]))


def _is_bare(branches: list[Any], strict: bool) -> bool:
    """Whether a value is a string, if it is not null."""
    others = [branch for branch in branches if branch != _NULL]
    strings = "string", ["string", "null"]
    typed = (is_text(x) or (not strict and isinstance(x, dict) and x.get("type") in strings) for x in others)
    return bool(others) and all(typed)


def _guessed(text: str) -> str:
    """For a value that no grammar has held to a type."""
    with suppress(ValueError):
        value = parse_json(PYTHON_CONSTANTS.get(text.strip(), text))
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    return json.dumps(text, ensure_ascii=False)


class Quoted(NamedTuple):
    """{city:<|"|>Rome<|"|>,days:2}, with the keys in alphabetical order."""

    quote: str

    @property
    def tags(self) -> tuple[str, ...]:
        return self

    def rule(self, grammar: Grammar, tool: Tool) -> str:
        parts = Parts(tool.parameters if tool.strict else ANY_OBJECT)
        return _QuotedRules(grammar, parts, self.quote).root()

    def read(self, source: Scanner, tool: Tool) -> Reading[None]:
        return read_value(source, self.quote)


class _QuotedRules:
    def __init__(self, grammar: Grammar, parts: Parts, quote: str) -> None:
        self._grammar, self._parts, self._quote = grammar, parts, quote
        self._names: dict[str, str] = {}  # by schema, since one may contain itself
        self._undefined: list[tuple[str, Any]] = []

    def root(self) -> str:
        start = self.value(self._parts.root)
        while self._undefined:
            name, part = self._undefined.pop()
            self._grammar.define(name, either(map(self._branch, self._parts.branches(part))))
        return start

    def value(self, part: Any) -> str:
        if (key := json.dumps(part)) not in self._names:
            self._names[key] = self._grammar.name()
            self._undefined.append((self._names[key], part))
        return self._names[key]

    def _branch(self, part: Any) -> str:
        grammar = self._grammar
        if part == {}:
            return self.value({"type": ["string", "object", "array", "number", "boolean", "null"]})
        if part == _NULL:
            return '"null" | "None"'
        if is_text(part):
            return f"{literal(self._quote)} {text_rule(grammar, part, self._quote)}"
        if (listed := members(part)) is not None:
            others = part.get("additionalProperties", True)
            if listed or others is False:
                return f'"{{" {self._members(listed)} "}}"'
            member = f"{grammar.terminal(f'/{_KEY}:/')} {self.value(others)}"
            return f'"{{" {_repeated(member, 0, None)} "}}"'
        match part:
            case {"type": "array"} if part.keys() <= {"type", "items", "minItems", "maxItems"}:
                low, high = part.get("minItems", 0), part.get("maxItems")
                if type(low) is int and low >= 0 and (high is None or (type(high) is int and high > low)):
                    return f'"[" {_repeated(self.value(part.get("items", True)), low, high)} "]"'
        return self._parts.json(grammar, part)

    def _members(self, listed: dict[str, tuple[Any, bool]]) -> str:
        """From the last one back: what may come from here on, as the first member and after another."""
        first = later = '""'
        for key in sorted(listed, key=str.lower, reverse=True):
            part, required = listed[key]
            written = key if re.fullmatch(_KEY, key) else json.dumps(key, ensure_ascii=False)
            member = f"{literal(written + ':')} {self.value(part)} {later}"
            first = self._grammar.rule(member if required else f"{member} | {first}")
            later = self._grammar.rule(f'"," {member}' if required else f'"," {member} | {later}')
        return first


def _repeated(item: str, low: int, high: int | None) -> str:
    more = f'("," {item}){{{max(low - 1, 0)},{"" if high is None else high - 1}}}' if high != 1 else ""
    return f"({item} {more})" + "?" * (low == 0)
