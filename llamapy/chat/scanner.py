"""Reading a text while it is being written, without ever giving out something that must be taken back.

A reader is a generator that goes through the text from the start, as if it were all there. It yields an
`Event` for what it finds, and None where it has to wait for more text.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterable
from typing import Literal, NamedTuple

from ..tokenizer.base import any_of

type Kind = Literal["text", "reasoning", "call", "arguments"]


class Event(NamedTuple):
    """More of the answer or of the thinking, a tool call's name, or more of the JSON of its arguments."""

    kind: Kind
    text: str
    id: str = ""  # of a call


type Reading[Result] = Generator[Event | None, None, Result]
type Reader = Callable[[Scanner], Reading[object]]


class Markers:
    """Strings to look for."""

    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = sorted(filter(None, strings))
        self.pattern, self._longest = any_of(self.strings), max(map(len, self.strings), default=0)

    def may_grow_into_one(self, text: str) -> bool:
        at = bisect_left(self.strings, text)
        return at < len(self.strings) and self.strings[at].startswith(text)

    def undecided_from(self, text: str) -> int:
        """The index from which the rest of the text may be the start of one."""
        for start in range(max(len(text) - self._longest, 0), len(text)):
            if self.may_grow_into_one(text[start:]):
                return start
        return len(text)


class Scanner:
    """Runs a reader on the text that is added, and gives it the means to wait."""

    def __init__(self, reader: Reader) -> None:
        self.unread, self.ended = "", False
        self.stopped = False  # the reader wants no more
        self._reading = reader(self)

    def add(self, text: str, last: bool = False) -> list[Event]:
        self.unread, self.ended = self.unread + text, last
        events: list[Event] = []
        for event in self._reading:
            if event is None:
                return events
            if event.text:
                events.append(event)
        self.stopped = True
        return events

    def take(self, length: int) -> str:
        taken, self.unread = self.unread[:length], self.unread[length:]
        return taken

    def skip(self, markers: Markers) -> Reading[str]:
        """Takes the marker that comes next, if one does."""
        while not (found := markers.pattern.match(self.unread)):
            if self.ended or not markers.may_grow_into_one(self.unread):
                return ""
            yield None
        return self.take(found.end())

    def skip_all(self, characters: str) -> Reading[str]:
        while not (rest := self.unread.lstrip(characters)) and not self.ended:
            yield None
        return self.take(len(self.unread) - len(rest))

    def find(self, pattern: re.Pattern[str]) -> Reading[re.Match[str]]:
        """Takes everything up to the end of the first match."""
        while not (found := pattern.search(self.unread)):
            yield None
        self.take(found.end())
        return found

    def until(
        self, markers: Markers, event: Callable[[str], Event], trim: bool = False
    ) -> Reading[tuple[str, str]]:
        """Passes on the text before the first marker. Returns that marker, and the white space before it,
        which only `trim` keeps back."""
        while not markers.strings:  # the usual case, which must cost a token next to nothing
            text, self.unread = self.unread, ""
            yield event(text)
            yield None
        while not (found := markers.pattern.search(self.unread)):
            safe = self.unread if self.ended else self.unread[: markers.undecided_from(self.unread)]
            yield event(self.take(len(safe.rstrip() if trim and not self.ended else safe)))
            yield None
        before = self.take(found.end())[: found.start()]
        yield event(kept := before.rstrip() if trim else before)
        return found[0], before[len(kept) :]


def as_text(text: str) -> Event:
    return Event("text", text)


def joined(events: Iterable[Event]) -> list[Event]:
    """Neighbours of a kind become one."""
    groups: list[list[Event]] = []
    for event in events:
        if groups and groups[-1][0].kind == event.kind != "call":
            groups[-1].append(event)
        else:
            groups.append([event])
    return [group[0]._replace(text="".join(event.text for event in group)) for group in groups]
