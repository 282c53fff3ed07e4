"""`llamapy trace`: write a page that shows one prompt's way through the model."""

import os
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from ..analysis.views.trace_facts import trace_facts
from ..analysis.views.trace_page import MARK, trace_page
from ..errors import Error
from ..formats.diagnose import about
from ..progress import megabytes, printable
from ..system.files import write_atomically
from ..system.inputs import check_not_input
from .common import load_model, print_report, progress_bars, read_text

MAX_TOKENS = 1024  # the attention maps grow with the square of this


def main(options: Namespace) -> None:
    prompt = options.prompt if options.file is None else read_text(options.file)
    output = Path(options.output).expanduser()
    _check_replaceable(output)
    with load_model(options) as model, progress_bars() as progress:
        if (count := len(ids := model.prompt_tokens(prompt))) > MAX_TOKENS:
            raise Error(f"the prompt has {count:,} tokens, but a page shows at most {MAX_TOKENS:,}; cut it")
        facts = trace_facts(model.trace(ids), model.tokenizer, progress)
    facts |= {"config": asdict(model.config), "threads": model.threads}
    # A page may be passed on, so it names the model but not the folders above it.
    page = trace_page(facts | {"model": printable(os.path.basename(os.path.abspath(options.model)))})
    with about(output):
        write_atomically({output: [page]})
    tokens, operations = len(facts["tokens"]), len(facts["operations"])
    report = {"output": options.output, "bytes": len(page), "tokens": tokens, "operations": operations}
    line = f"{megabytes(len(page))}; tokens: {tokens}, operations: {operations}"
    print_report(options, report, {options.output: line})


def _check_replaceable(path: Path) -> None:
    with about(path):
        check_not_input(path)
        if not path.exists():
            return
        if not path.is_file():
            raise Error("this exists and is not a file; name the page to write")
        with path.open("rb") as file:
            if file.read(len(MARK)) not in (MARK, b""):
                raise Error("this exists and is not a trace; choose another name for the page")
