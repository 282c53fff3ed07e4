"""`llamapy run`: continue a prompt."""

import sys
import time
from argparse import Namespace

from ..errors import Error
from ..progress import notice
from .common import load_model, read_text

# A terminal would obey these rather than show them.
_CONTROL_CHARACTERS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\t"), ord("\n")})


def main(options: Namespace) -> None:
    prompt = (options.prompt or "") if options.file is None else read_text(options.file)
    with load_model(options) as model:
        tokens = model.prompt_tokens(prompt)
        stream = model.stream(
            tokens,
            max_tokens=_max_tokens(options, len(tokens)),
            # Values out of range mean what they mean to run.c.
            temperature=max(options.temperature, 0.0),
            top_p=options.top_p if 0 <= options.top_p <= 1 else 0.9,
            seed=options.seed or None,
            stop=options.stop,
        )
        _write("" if options.no_echo else prompt)
        _write(next(stream, ""))
        start, before = time.perf_counter(), len(stream.tokens)
        for piece in stream:
            _write(piece)
        seconds = time.perf_counter() - start
        _write("\n")

        if len(tokens) + len(stream.tokens) > model.context:
            notice(f"stopped at the end of the context ({model.context} tokens)")
        if len(stream.tokens) > before:
            notice(f"achieved tok/s: {(len(stream.tokens) - before) / seconds:.1f}")


def _max_tokens(options: Namespace, prompt_length: int) -> int | None:
    if options.steps is None:
        return 256 if options.max_tokens is None else options.max_tokens
    if options.steps <= 0:
        return options.max_tokens
    if options.steps < prompt_length:
        raise Error(
            f"-n {options.steps} counts the prompt too, which has {prompt_length} tokens;"
            " use --max-tokens to count new ones"
        )
    new_tokens = options.steps - prompt_length + 1  # the prompt's last position gives the first
    return new_tokens if options.max_tokens is None else min(new_tokens, options.max_tokens)


def _write(text: str) -> None:
    sys.stdout.write(text.translate(_CONTROL_CHARACTERS) if sys.stdout.isatty() else text)
    sys.stdout.flush()
