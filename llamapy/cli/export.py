"""`llamapy export`: convert a model to another format."""

import signal
import sys
from argparse import Namespace

from ..exporting import export
from ..progress import megabytes
from .common import print_report, progress_bars


def main(options: Namespace) -> None:
    # Leaving by an exception removes the temporary file, as it does after Ctrl-C.
    for name in ("SIGTERM", "SIGHUP"):
        if (number := getattr(signal, name, None)) and signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    with progress_bars(smallest=1) as progress:
        source_bytes, files = export(
            options.model,
            options.output,
            options.dtype,
            format=options.format,
            tokenizer=options.tokenizer,
            force=options.force,
            progress=progress,
        )
    sizes = {str(path): size for path, size in files.items()}
    facts = {
        "output": options.output,
        "bytes": sum(sizes.values()),
        "source_bytes": source_bytes,
        "files": sizes,
    }
    lines = {f"from {options.model}": source_bytes} | {f"to {path}": size for path, size in sizes.items()}
    print_report(options, facts, {label: megabytes(size) for label, size in lines.items()})
