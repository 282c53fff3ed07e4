"""What the commands share: loading with a progress bar, reading a text, and printing a report."""

import json
import os
import signal
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..api import Model, load
from ..chat.named_templates import NAMED, template_text
from ..errors import Error
from ..progress import Progress, megabytes, no_progress, printable, reporting_to
from ..system.inputs import note_input

MAX_FILE_LENGTH = 64 << 20  # characters


def exit_on_signals() -> None:
    """Make SIGTERM and a closed terminal end the command by an exception, so that it saves and cleans up."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]

    exits: dict[object, int] = {128 + number: number for number in numbers}

    def leave(received: int, _: object) -> None:
        if hasattr(signal, "SIGHUP"):  # a closed terminal sends it twice
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        sys.exit(128 + received)

    def send_again(ignored: Any) -> None:
        """Python ignores an exception inside a `__del__`, so a signal that lands there would be lost."""
        if number := exits.get(getattr(ignored.exc_value, "code", None)):
            signal.signal(number, leave)
            threading.Timer(0.01, os.kill, [os.getpid(), number]).start()
        else:
            sys.__unraisablehook__(ignored)

    sys.unraisablehook = send_again
    for number in numbers:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, leave)


def load_model(options: Namespace) -> Model:
    with progress_bars() as progress:
        return load(**loading_options(options), progress=progress)


def loading_options(options: Namespace) -> dict[str, Any]:
    names: tuple[str, ...] = "tokenizer", "threads", "context", "quantize", "cache_memory", "cache_type"
    names += "speculate", "draft", "device", "gpu_layers", "lora"
    given = {name: getattr(options, name) for name in names}
    return given | {"source": options.model, "chat_template": chat_template(options)}


def chat_template(options: Namespace) -> str | None:
    """A name, or the text of a file."""
    name = options.chat_template
    if name is None or name.lower() in NAMED:
        return name
    if not os.path.lexists(name):
        raise Error(f"{name:.200}: --chat-template takes a file's name, or one of {', '.join(NAMED)}")
    return template_text(read_text(name)) + "\n"  # Jinja drops a final newline too


@contextmanager
def progress_bars(smallest: int = 16 << 20, delay: float = 0) -> Iterator[Progress]:
    """A bar for each task from a size up, on a terminal. A warm start has none, and does not import rich.

    With a `delay` in seconds, bars show only after that, and go away at the end.
    """
    bars: Any = None
    tasks: dict[str, int] = {}
    due = time.monotonic() + delay

    def show(task: str, done: int, total: int) -> None:
        nonlocal bars
        in_bytes = task in ("downloading", "converting")
        if in_bytes and (total < smallest or (task not in tasks and done < min(total, 1 << 20))):
            return
        if bars is None:
            if delay and (time.monotonic() < due or done == total):
                return
            from rich import console, progress

            bar, remaining = progress.BarColumn(), progress.TimeRemainingColumn()
            columns = progress.SpinnerColumn(), "{task.description}", bar, "{task.fields[count]}", remaining
            shown = progress.Progress(*columns, console=console.Console(stderr=True), transient=bool(delay))
            bars = stack.enter_context(shown)
        if task not in tasks:
            tasks[task] = bars.add_task(task, total=total, count="")
        count = f"{megabytes(done)} of {megabytes(total)}" if in_bytes else f"{done:,} of {total:,}"
        bars.update(tasks[task], completed=done, total=total, count=count)

    with ExitStack() as stack, reporting_to(progress := show if sys.stderr.isatty() else no_progress):
        yield progress


def print_report(options: Namespace, facts: dict[str, Any], lines: dict[str, str]) -> None:
    """The facts for programs, or the labelled lines for people."""
    width = max(map(len, lines)) + 2
    text = "\n".join(printable(f"{label:{width}}{value}") for label, value in lines.items())
    print(json.dumps(facts, indent=2) if options.json else text)


def read_text(name: str) -> str:
    """A user's file, or standard input for `-`."""
    note_input(0 if name == "-" else Path(name))
    try:
        with open(0 if name == "-" else name, encoding="utf-8-sig", closefd=name != "-") as file:
            text = file.read(MAX_FILE_LENGTH + 1)
    except OSError as error:
        raise Error(f"{name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Error(f"{name}: the text must be UTF-8; save it in that encoding") from None
    if "\0" in text:
        raise Error(f"{name}: the text must be UTF-8, but has NUL bytes; save it in that encoding")
    if len(text) > MAX_FILE_LENGTH:
        raise Error(f"{name}: a text file may have at most {MAX_FILE_LENGTH:,} characters")
    return text.removesuffix("\n")  # editors and `echo` add it unasked
