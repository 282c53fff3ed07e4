"""`llamapy run`: answer a question, or continue a prompt."""

import sys
from argparse import Namespace
from contextlib import closing
from typing import Any

from ..api import Model
from ..errors import Error
from ..progress import notice
from ..sampling.options import DEFAULTS
from .common import exit_on_signals, load_model, read_text
from .generation import check_ending, open_session, sampling_options, thinking_option, tokens_allowed
from .printing import Printer


def main(options: Namespace) -> None:
    text = _question(options) if options.question else options.prompt or ""
    if not options.question and options.file is not None:
        text = read_text(options.file)
    sampling = sampling_options(options)
    if options.question:
        from ..system.isolation import start_helper

        start_helper("chat.sandbox")  # for the template, while the model loads
    with load_model(options) as model:
        has_template = bool(model.metadata.get("chat_template"))
        if options.question and has_template:
            return _answer(model, options, text, sampling | thinking_option(options))
        if has_template and options.prompt and sys.stdout.isatty():
            notice('-i continues a text. To ask this chat model: llamapy run MODEL "a question"')
        _continue(model, options, text, sampling)


def _question(options: Namespace) -> str:
    name = options.file or ("-" if sys.stdin and not sys.stdin.isatty() else None)
    parts = read_text(name) if name else "", " ".join(options.question)
    if not (text := "\n\n".join(filter(str.strip, parts))):
        raise Error("the question is empty")
    return text


def _answer(model: Model, options: Namespace, question: str, sampling: dict[str, Any]) -> None:
    from .dialogue import Dialogue, session_lock

    exit_on_signals()
    with session_lock(options.session), closing(Dialogue(model, options, sampling)) as dialogue:
        if not dialogue.turn(question):
            raise KeyboardInterrupt
    dialogue.printer.report()


def _continue(model: Model, options: Namespace, prompt: str, sampling: dict[str, Any]) -> None:
    if options.steps is None and options.max_tokens is None:
        options.max_tokens = DEFAULTS["max_tokens"]
    tokens, printer = model.prompt_tokens(prompt), Printer()
    session = open_session(model, options.session)
    if session.messages:
        raise Error(f"{options.session}: this session holds a conversation; go on with `llamapy chat`")
    stream = model.stream(tokens, tokens_allowed(options, len(tokens)), **sampling)
    printer.show(stream, "" if options.no_echo or options.question else prompt)

    if session.tokens:
        cached = stream.result().cached_tokens
        notice(f"{cached} of the prompt's {len(tokens)} tokens came from the session")
    if options.session is not None:
        model.save_session(options.session, tokens + stream.tokens)
    check_ending(options, stream, model.context)
    printer.report()
