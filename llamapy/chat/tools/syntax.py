"""How a model writes tool calls. One description gives the grammar that holds it to that, and the reader."""

import json
import re
import secrets
import string
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...sampling.grammar import Grammar, either, literal
from ..scanner import Event, Reading, Scanner
from .notations import Json, Notation
from .offer import NAME, Offer

ID = "\0"  # stands where a model writes an id for its call
_ID_PATTERN = "[a-zA-Z0-9]{9}"
TAG = re.compile(r"<[^<>\s]*>|\[[A-Z_/]+\]")


class CallSyntax(NamedTuple):
    """OPENING name MIDDLE arguments BETWEEN name MIDDLE arguments CLOSING"""

    # The first of each is the proper one. Models also write the others, while no grammar holds them yet.
    openings: tuple[str, ...]
    middles: tuple[str, ...]
    between: str | None  # None if a reply may have only one call
    closing: str
    notation: Notation = Json()

    @property
    def spelled(self) -> str:
        """Each fixed part."""
        return "".join([*self.openings, *self.middles, self.between or "", self.closing, *self.notation.tags])

    @property
    def is_tagged(self) -> bool:
        """Whether the start of a call tells it from an answer in JSON."""
        return bool(_trigger(self.openings[0]))

    def triggers(self, names: Iterable[str]) -> list[str]:
        """Where free text has one of these, calls begin. Without a tag it takes a tool's name to tell."""
        tags = {opening: _trigger(opening) for opening in self.openings}
        heads = [
            opening + x + y for opening, tag in tags.items() if not tag for x in names for y in self.middles
        ]
        return [*filter(None, tags.values()), *heads]

    def write(self, calls: Iterable[Mapping[str, Any]]) -> str:
        """For a template that does not. Only for a syntax with JSON."""
        written = (
            x["name"] + self.middles[0] + json.dumps(x["arguments"], ensure_ascii=False) for x in calls
        )
        return self.openings[0] + (self.between or "").join(written) + self.closing

    def read(self, source: Scanner, offer: Offer) -> Reading[None]:
        """From the first opening on. The grammar has seen to the form."""
        head, before = rf"({NAME}){_pattern(self.middles)}(?=[^\w.-])", _pattern(self.openings)
        while True:
            name = (yield from source.find(re.compile(rf"\A{before}{head}")))[1]
            yield Event("call", name, _new_id())
            yield from self.notation.read(source, offer.callable[name])
            before = _pattern([self.between]) if self.between else "(?!)"


class CallRules:
    """The part of a grammar for the calls of one offer."""

    def __init__(self, grammar: Grammar, syntax: CallSyntax, offer: Offer) -> None:
        self._grammar, self._syntax = grammar, syntax
        self._arguments = {x: syntax.notation.rule(grammar, tool) for x, tool in offer.callable.items()}
        self._call = self._named_call(syntax.middles[:1])
        self._first_call = (
            self._named_call(syntax.middles) if syntax.middles[1:] and syntax.is_tagged else self._call
        )
        self._rest = _rule(syntax.closing)
        if offer.parallel and syntax.between:
            if syntax.closing:  # a newline after it must not commit the model to another call
                self._rest = either([self._rest, _rule(syntax.closing + "\n")])
            self._rest = f"({_rule(syntax.between)} {self._call})* {self._rest}"

    def at_once(self) -> str:
        return f"{_rule(self._syntax.openings[0])} {self._call} {self._rest}"

    def after(self, text: str) -> list[str]:
        """The ways in which the terminal of that name goes on into calls. They match `triggers`."""
        grammar, syntax = self._grammar, self._syntax
        by_trigger = defaultdict(list)
        for opening in syntax.openings:
            by_trigger[_trigger(opening)].append(opening)
        untagged, ways = by_trigger.pop("", None), []
        for tag, openings in by_trigger.items():
            remainder = either(_rule(opening.removeprefix(tag)) or '""' for opening in openings)
            ways.append(f"{grammar.lazy(f'{text} {literal(tag)}')} {remainder} {self._first_call}")
        for name, arguments in self._arguments.items() if untagged else ():
            head = (
                f"{either(map(_rule, untagged or ()))} {literal(name)} {either(map(_rule, syntax.middles))}"
            )
            ways.append(f"{grammar.lazy(f'{text} {head}')} {arguments}")
        return [f"{way} {self._rest}" for way in ways]

    def _named_call(self, middles: Iterable[str]) -> str:
        grammar, middle = self._grammar, either(_rule(x) or '""' for x in middles)
        calls = (
            f"{grammar.terminal(f'{literal(x)} {middle}')} {rule}" for x, rule in self._arguments.items()
        )
        return grammar.rule(either(calls))


def _new_id() -> str:
    """Mistral's templates accept only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def _trigger(opening: str) -> str:
    """The start of an opening that begins calls and nothing else, such as `<tool_call>`."""
    if opening.endswith("to=functions."):  # gpt-oss's, whose tags also begin its answers
        return opening
    return tag[0] if (tag := TAG.match(opening)) else ""


def _rule(text: str) -> str:
    return f" /{_ID_PATTERN}/ ".join(map(literal, text.split(ID)))


def _pattern(texts: Iterable[str]) -> str:
    escaped = (_ID_PATTERN.join(map(re.escape, text.split(ID))) for text in texts)
    return f"(?:{'|'.join(sorted(escaped, key=len, reverse=True))})"
