"""`llamapy export`: convert a model to one `.bin`."""

from argparse import Namespace
from pathlib import Path

from ..api import export
from .common import megabytes, print_report, progress_bars


def main(options: Namespace) -> None:
    with progress_bars() as progress:
        export(
            options.model,
            options.output,
            options.dtype,
            tokenizer=options.tokenizer,
            force=options.force,
            progress=progress,
        )
    size = Path(options.output).expanduser().stat().st_size
    print_report(options, {"output": options.output, "bytes": size}, {options.output: megabytes(size)})
