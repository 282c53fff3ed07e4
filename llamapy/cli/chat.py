"""`llamapy chat`: a conversation, typed or piped in, one message a line."""

import sys
from argparse import Namespace
from contextlib import closing
from itertools import chain

from ..system.isolation import start_helper
from .common import MAX_FILE_LENGTH, exit_on_signals, load_model, read_text
from .dialogue import Dialogue, session_lock
from .generation import chat_options


def main(options: Namespace) -> None:
    first = (options.prompt if options.file is None else read_text(options.file)) or ""
    sampling = chat_options(options)
    exit_on_signals()
    start_helper("chat.sandbox")  # for the template, while the model loads
    with (
        session_lock(options.session),
        load_model(options) as model,
        closing(Dialogue(model, options, sampling)) as chat,
    ):
        if sys.stdin:
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
        if sys.stdin and sys.stdin.isatty():
            from .editor import converse  # slow to import

            converse(chat, first)
        else:
            lines = iter(lambda: sys.stdin.readline(MAX_FILE_LENGTH), "") if sys.stdin else ()
            for text in filter(str.strip, chain([first], map(str.rstrip, lines))):
                chat.turn(text)
    chat.printer.report()
