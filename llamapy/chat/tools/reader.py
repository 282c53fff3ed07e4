"""Parting a reply's text into content and calls, as it comes. The grammar has seen to their form."""

import re
from bisect import bisect_left
from dataclasses import dataclass

from ...tokenizer.base import any_of
from ..special_tokens import Thinking

_HEAD = re.compile(r'"name": ?"([^"]+)", ?"\w+": (?=\{)')


@dataclass
class CallPart:
    index: int
    name: str | None  # only in a call's first part
    arguments: str = ""  # a call's parts join to its JSON


class CallReader:
    """Like a stop string, text that may turn out to start a call is held back."""

    def __init__(
        self, triggers: list[str], after_text: bool = True, thinking: Thinking | None = None
    ) -> None:
        """Without `after_text`, a reply that starts with anything else is all content."""
        self._triggers, self._after_text = sorted(triggers), after_text
        self._trigger, self._longest = any_of(triggers), max(map(len, triggers), default=0)
        self._thinking = thinking  # until it has ended, or the reply has begun without it
        self._held, self._in_calls = "", False
        self._depth, self._in_string, self._escaped = 0, False, False  # within the arguments
        self.count = 0  # calls that have begun

    @property
    def complete(self) -> bool:
        """Whether there are calls, and the last one's arguments have ended."""
        return self.count > 0 and not self._depth

    def add(self, text: str, last: bool = False) -> tuple[str, list[CallPart]]:
        self._held += text
        content = self._take_thought(self._thinking) if self._thinking else ""
        if not (self._thinking or self._in_calls):
            content += self._take_content()
        parts = self._take_calls() if self._in_calls else []
        if last and not self.count:  # it ended before any name
            content, self._held = content + self._held, ""
        return content, parts

    def _take_thought(self, thinking: Thinking) -> str:
        text = self._held
        if not thinking.is_open:
            start = text.lstrip(" \t\r\n")[: len(thinking.opening)]
            if start != thinking.opening:
                self._thinking = thinking if thinking.opening.startswith(start) else None
                return ""
            self._thinking = thinking._replace(is_open=True)
        if (end := text.find(thinking.closing)) >= 0:
            self._thinking, stop = None, end + len(thinking.closing)
        else:
            stop = max(len(text) - len(thinking.closing), 0)  # the rest may be the start of the closing
        self._held = text[stop:]
        return text[:stop]

    def _take_content(self) -> str:
        text = self._held
        find = self._trigger.search if self._after_text else self._trigger.match
        if self._triggers and (found := find(text)):
            self._in_calls, stop = True, found.start()
        else:
            places = range(max(len(text) - self._longest, 0), len(text))
            stop = next((at for at in places if self._starts_a_trigger(text[at:])), len(text))
            if stop and not self._after_text:
                self._triggers, stop = [], len(text)
        content = text[:stop].rstrip() if self._triggers else text  # white space before a call is the call's
        self._held = text[len(content) :]
        return content

    def _starts_a_trigger(self, text: str) -> bool:
        at = bisect_left(self._triggers, text)
        return at < len(self._triggers) and self._triggers[at].startswith(text)

    def _take_calls(self) -> list[CallPart]:
        parts = []
        while self._held:
            if self._depth:
                part = CallPart(self.count - 1, None)
            elif head := _HEAD.search(self._held):
                part, self._held = CallPart(self.count, head[1]), self._held[head.end() :]
                self.count += 1
            else:
                break
            length = self._arguments_length()
            part.arguments, self._held = self._held[:length], self._held[length:]
            parts.append(part)
        return parts

    def _arguments_length(self) -> int:
        for length, character in enumerate(self._held, 1):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            else:
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    return length
        return len(self._held)
