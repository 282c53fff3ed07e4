"""What the commands share: loading with a progress bar, and printing a report."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..api import Model, load
from ..progress import Progress, no_progress


def load_model(options: Namespace) -> Model:
    with progress_bars() as progress:
        return load(
            options.model,
            options.tokenizer,
            options.threads,
            options.context,
            options.quantize,
            progress=progress,
        )


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar for each large task, on a terminal. A warm start has none, and so does not import rich."""
    bars: Any = None
    tasks: dict[str, int] = {}

    def show(task: str, done: int, total: int) -> None:
        nonlocal bars
        if total < 16 << 20 or (task not in tasks and done < 1 << 20):
            return
        if bars is None:
            from rich import console, progress

            columns = (
                "{task.description}",
                progress.BarColumn(),
                progress.DownloadColumn(),
                progress.TimeRemainingColumn(),
            )
            bars = stack.enter_context(progress.Progress(*columns, console=console.Console(stderr=True)))
        if task not in tasks:
            tasks[task] = bars.add_task(task, total=total)
        bars.update(tasks[task], completed=done, total=total)

    with ExitStack() as stack:
        yield show if sys.stderr.isatty() else no_progress


def print_report(options: Namespace, facts: dict[str, Any], lines: dict[str, str]) -> None:
    """The facts for programs, or the labelled lines for people."""
    width = max(map(len, lines)) + 2
    print(
        json.dumps(facts, indent=2)
        if options.json
        else "\n".join(f"{k:{width}}{v}" for k, v in lines.items())
    )


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
