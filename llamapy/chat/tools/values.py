"""What the notations share: a tool's schema, part by part, and reading one value as JSON."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ...errors import Error
from ...sampling.grammar import ANY_TEXT, Grammar, either, literal
from ...sampling.schema import checked_schema, json_rule
from ...sampling.schema_rewriting import referred_to
from ..scanner import Event, Markers, Reading, Scanner
from ..thinking import SPACE

MAX_MEMBERS = 1000  # of one object: llguidance follows them by recursion
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as templates write them

_ASIDE = {"$defs", "definitions", "$schema"}
_LIMITS = "minLength", "maxLength", "pattern", "format", "items", "properties", "required"  # not of null
_WORD = re.compile(r'\A[^][{},:"<\n]+(?=[][{},:"<\n])')
_CHARACTER = re.compile(r"(?s).")
_IN_STRING = Markers('"\\')


class Parts:
    """A schema, for notations that cannot leave all of it to llguidance."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self.root = checked_schema(schema)

    def branches(self, part: Any) -> list[Any]:
        """The alternatives that a part allows, as far as it is nothing but a choice or a reference."""
        found, pending, followed = list[Any](), [part], set[str]()
        for one in pending:  # which grows
            if isinstance(one, dict):
                one = {key: value for key, value in one.items() if key not in _ASIDE}
            match one:
                case True:
                    found.append({})
                case {"anyOf": list(choices)} if len(one) == 1:
                    pending += choices
                case {"$ref": str(reference)} if (
                    len(one) == 1 and (target := referred_to(reference, self.root)) is not None
                ):
                    pending += [] if reference in followed else [target]
                    followed.add(reference)
                case {"type": list(types)} if len(one) == 1:
                    found += [{"type": kind} for kind in types]
                case {"type": [kind, "null"] | ["null", kind]} if not one.keys() - {"type", *_LIMITS}:
                    found += [one | {"type": kind}, {"type": "null"}]
                case _:
                    found.append(one)
        return found or [part]

    def json(self, grammar: Grammar, part: Any) -> str:
        """A rule for a part as plain JSON. Its references need the whole schema beside it."""
        if '"$ref"' in json.dumps(part):
            moved = json.dumps([part, self.root]).replace('"$ref": "#', '"$ref": "#/$defs/root')
            part, root = json.loads(moved)
            part = {"allOf": [part], "$defs": {"root": root}}
        return grammar.rule(json_rule(part if isinstance(part, dict) else {"allOf": [part]}))


def members(part: Any) -> dict[str, tuple[Any, bool]] | None:
    """An object's schemas by key, and whether each is required. None if that does not describe it."""
    if not (isinstance(part, dict) and part.get("type") == "object"):
        return None
    listed, required = part.get("properties", {}), part.get("required", [])
    if part.keys() - {"type", "properties", "required", "additionalProperties"} or not (
        isinstance(listed, dict) and isinstance(required, list) and all(isinstance(x, str) for x in required)
    ):
        return None
    listed = listed | {key: part.get("additionalProperties", True) for key in required if key not in listed}
    if len(listed) > MAX_MEMBERS:
        raise Error(f"for this model, an object in a tool's schema may have {MAX_MEMBERS:,} properties")
    return {key: (one, key in required) for key, one in listed.items() if one is not False or key in required}


def is_text(part: Any) -> bool:
    """Whether a string of this kind can be written without quotes and escapes."""
    match part:
        case {"enum": [_, *_] as choices} if part.keys() <= {"enum", "type"}:
            return part.get("type", "string") == "string" and all(isinstance(x, str) for x in choices)
        case {"const": str()}:
            return part.keys() <= {"const", "type"} and part.get("type", "string") == "string"
        case {"type": "string"} if part.keys() <= {"type", "minLength", "maxLength"}:
            return all(type(value) is int for key, value in part.items() if key != "type")
    return False


def text_rule(grammar: Grammar, part: Mapping[str, Any], end: str, before_end: str = "") -> str:
    """Text that fits the part, and then the first `end`."""
    if part.keys() <= {"type"}:
        return grammar.lazy(f"{ANY_TEXT} {literal(end)}")
    if "enum" in part or "const" in part:
        text = either(literal(choice) or '""' for choice in part.get("enum", [part.get("const")]))
    else:
        text = f"/(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})/"
    return grammar.lazy(f"({text} {literal(before_end + end)}) & ~({ANY_TEXT} {literal(end)} /(?s:.+)/)")


def argument(text: str) -> Event:
    return Event("arguments", text)


def read_text(source: Scanner, ends: Markers) -> Reading[None]:
    """Bare text becomes a JSON string."""
    yield argument('"')
    yield from source.until(ends, lambda text: argument(json.dumps(text, ensure_ascii=False)[1:-1]))
    yield argument('"')


def read_value(source: Scanner, quote: str = "") -> Reading[None]:
    """One value of JSON, in which keys may be bare, and a string may be bare text between two `quote`s."""
    starts, quotes, depth = Markers([quote, *'"{}[],:']), Markers([quote]), 0
    while True:
        yield from source.skip_all(SPACE)
        if not (found := (yield from source.skip(starts))):
            word = (yield from source.find(_WORD))[0]
            is_key = source.unread.startswith(":")
            yield argument(
                json.dumps(word, ensure_ascii=False) if is_key else PYTHON_CONSTANTS.get(word, word)
            )
        elif found == quote:
            yield from read_text(source, quotes)
        elif found == '"':
            yield argument(found)
            while (yield from source.until(_IN_STRING, argument))[0] == "\\":
                yield argument("\\" + (yield from source.find(_CHARACTER))[0])
            yield argument(found)
        else:
            depth += (found in "{[") - (found in "}]")
            yield argument(found + " " * (found in ",:"))
        if not depth:
            return
