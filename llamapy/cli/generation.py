"""What the commands that generate share: their options, sessions, and printing a text as it comes."""

import os
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..api import Model, Session
from ..engine.stream import Stream
from ..errors import Error
from ..formats.diagnose import read_json
from ..progress import notice
from ..sampling.options import Options
from ..system.files import nearest_folder

# A terminal would obey these rather than show them.
_CONTROL_CHARACTERS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\t"), ord("\n")})
_PLAIN = "temperature", "top_p", "top_k", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty"


def sampling_options(options: Namespace) -> dict[str, Any]:
    """Only those that were given, since a chat's defaults are its model's."""
    given = {name: value for name in _PLAIN if (value := getattr(options, name)) is not None}
    # Values out of range mean what they mean to run.c.
    if given.get("temperature", 0) < 0:
        given["temperature"] = 0
    if not 0 <= given.get("top_p", 0) <= 1:
        given["top_p"] = 0.9
    others = {"seed": options.seed, "stop": options.stop, "logit_bias": dict(options.logit_bias)}
    given |= {name: value for name, value in others.items() if value}
    if options.special:
        given["skip_special_tokens"] = False
    if options.json_schema is not None:
        if not os.path.lexists(options.json_schema):
            raise Error(f"{options.json_schema:.200}: no such file; --json-schema takes a file's name")
        given["json_schema"] = read_json(Path(options.json_schema))
    Options(**given)  # a mistake should show before the model loads
    return given


def tokens_allowed(options: Namespace, prompt_length: int) -> int | None:
    """By `-n` and `--max-tokens` together."""
    if options.steps is None or options.steps <= 0:
        return options.max_tokens
    if options.steps < prompt_length:
        raise Error(
            f"-n {options.steps} counts the prompt too, which has {prompt_length} tokens;"
            " use --max-tokens to count new ones"
        )
    new_tokens = options.steps - prompt_length + 1  # the prompt's last position gives the first
    return new_tokens if options.max_tokens is None else min(new_tokens, options.max_tokens)


def open_session(model: Model, name: str | None) -> Session:
    """Fails now, and not after the work, if the session could not be saved."""
    if name is None:
        return Session([], None)
    path = Path(name).expanduser().resolve()
    folder = nearest_folder(path)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise Error(f"{name}: a session cannot be saved in {folder}")
    return model.load_session(name) if os.path.exists(path) else Session([], None)


class Printer:
    """Prints streams, and keeps count of the rate from each one's first token on."""

    def __init__(self) -> None:
        self._tokens, self._seconds = 0, 0.0

    def show(self, stream: Stream) -> None:
        write(next(stream, ""))
        start, before = time.perf_counter(), len(stream.tokens)
        for piece in stream:
            write(piece)
        self._seconds += time.perf_counter() - start
        self._tokens += len(stream.tokens) - before

    def report(self) -> None:
        if self._tokens:
            notice(f"achieved tok/s: {self._tokens / self._seconds:.1f}")


def write(text: str) -> None:
    sys.stdout.write(text.translate(_CONTROL_CHARACTERS) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def check_ending(options: Namespace, stream: Stream, context: int) -> None:
    done = stream.result()
    full = done.finish_reason == "length" and done.prompt_tokens + len(done.tokens) > context
    if options.json_schema is not None and done.finish_reason == "length":
        remedy = "the context is full" if full else "raise --max-tokens"
        raise Error(f"the JSON was cut short after {len(done.tokens)} tokens; {remedy}")
    if full:
        notice(f"stopped at the end of the context ({context} tokens)")
