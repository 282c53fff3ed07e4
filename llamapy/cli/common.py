"""What the commands share: loading with a progress bar, reading a text, and printing a report."""

import json
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..api import Model, load
from ..errors import Error
from ..progress import Progress, megabytes, no_progress, printable
from ..system.inputs import note_input

MAX_FILE_LENGTH = 64 << 20  # characters


def exit_on_signals() -> None:
    """Make SIGTERM and a closed terminal end the command by an exception, so that it saves and cleans up."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]

    def leave(received: int, _: object) -> None:
        if hasattr(signal, "SIGHUP"):  # a closed terminal sends it twice
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        sys.exit(128 + received)

    for number in numbers:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, leave)


def load_model(options: Namespace) -> Model:
    with progress_bars() as progress:
        return load(**loading_options(options), progress=progress)


def loading_options(options: Namespace) -> dict[str, Any]:
    names: tuple[str, ...] = "tokenizer", "threads", "context", "quantize", "cache_memory"
    names += "speculate", "draft", "device", "gpu_layers"
    return {"source": options.model} | {name: getattr(options, name) for name in names}


@contextmanager
def progress_bars(smallest: int = 16 << 20) -> Iterator[Progress]:
    """A bar for each task from a size up, on a terminal. A warm start has none, and does not import rich."""
    bars: Any = None
    tasks: dict[str, int] = {}

    def show(task: str, done: int, total: int) -> None:
        nonlocal bars
        in_bytes = task in ("downloading", "converting")
        if in_bytes and (total < smallest or (task not in tasks and done < min(total, 1 << 20))):
            return
        if bars is None:
            from rich import console, progress

            bar, remaining = progress.BarColumn(), progress.TimeRemainingColumn()
            columns = "{task.description}", bar, "{task.fields[count]}", remaining
            bars = stack.enter_context(progress.Progress(*columns, console=console.Console(stderr=True)))
        if task not in tasks:
            tasks[task] = bars.add_task(task, total=total, count="")
        count = f"{megabytes(done)} of {megabytes(total)}" if in_bytes else f"{done} of {total}"
        bars.update(tasks[task], completed=done, total=total, count=count)

    with ExitStack() as stack:
        yield show if sys.stderr.isatty() else no_progress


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
