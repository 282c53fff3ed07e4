"""How slow work reports on itself. The library prints nothing; a front end shows these."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

type Progress = Callable[[str, int, int], None]  # (what is being done, how much is done, how much in all)

notice = logging.getLogger("llamapy").info


def no_progress(task: str, done: int, total: int) -> None:
    pass


_listener: ContextVar[Progress] = ContextVar("progress", default=no_progress)


@contextmanager
def reporting_to(progress: Progress) -> Iterator[None]:
    """For work that starts too deep inside to be handed a callback, as compiling does."""
    with _listener.set(progress):
        yield


def report(task: str, done: int, total: int) -> None:
    _listener.get()(task, done, total)


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 100_000 else f"{size / 1e3:.1f} kB"


def printable(text: str) -> str:
    """A message may quote a file, and what a file holds must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
