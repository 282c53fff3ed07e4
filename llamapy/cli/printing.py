"""Printing a text as it comes: the answer to standard output, and the thinking to standard error."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import closing
from itertools import chain
from typing import Protocol, TextIO

from ..chat.scanner import Event
from ..engine.stream import Stream
from ..errors import Error
from ..progress import notice
from .common import progress_bars

# A terminal would obey these rather than show them.
_CONTROL_CHARACTERS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\t"), ord("\n")})
BAR_DELAY = 0.5  # seconds


def harmless(text: str, file: TextIO) -> str:
    return text.translate(_CONTROL_CHARACTERS) if file.isatty() else text


def _write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()


class Writer(Protocol):
    def add(self, text: str) -> None: ...

    def close(self) -> None:
        """Ends the line."""


class Plain:
    def add(self, text: str) -> None:
        _write(text)

    def close(self) -> None:
        _write("\n")


class Thoughts:
    """Dimmed, on a terminal."""

    def __init__(self) -> None:
        self._dim, self._open = sys.stderr.isatty() and _has_styles(), False

    def add(self, text: str) -> None:
        text = harmless(text, sys.stderr)
        print(f"\x1b[2m{text}\x1b[22m" if self._dim else text, end="", file=sys.stderr, flush=True)
        self._open = True

    def close(self) -> None:
        if self._open:
            print("\n", file=sys.stderr, flush=True)
        self._open = False


class Printer:
    """Prints streams, and keeps count of the rate from each one's first token on."""

    def __init__(self) -> None:
        self._tokens, self._seconds = 0, 0.0

    def show(
        self,
        stream: Stream,
        before: str = "",
        markdown: bool = False,
        keep: Callable[[], None] = lambda: None,
    ) -> None:
        """`before` goes in front of the answer. `keep` is called before the newline that shows its end."""
        writer: Writer = Plain()
        if markdown and sys.stdout.isatty() and _has_styles():
            from .markdown import Markdown  # slow to import

            writer = Markdown(column=len(before))
        with closing(writer), closing(thoughts := Thoughts()):
            try:
                self._show(stream, before, writer, thoughts)
            finally:
                if not isinstance(sys.exception(), Error):
                    keep()

    def _show(self, stream: Stream, before: str, writer: Writer, thoughts: Thoughts) -> None:
        with progress_bars(delay=BAR_DELAY) as progress:
            stream.prefill(progress)
        start, known = time.perf_counter(), len(stream.tokens)
        for event in chain(stream.events(), [Event("text", "")]):
            if event.kind == "reasoning":
                thoughts.add(event.text)
            else:
                thoughts.close()
                if before:
                    _write(harmless(before, sys.stdout))
                    before = ""
                writer.add(harmless(event.text, sys.stdout))
        self._seconds += time.perf_counter() - start
        self._tokens += len(stream.tokens) - known

    def report(self) -> None:
        if self._tokens:
            notice(f"achieved tok/s: {self._tokens / self._seconds:.1f}")


def _has_styles() -> bool:
    return os.environ.get("TERM") != "dumb"
