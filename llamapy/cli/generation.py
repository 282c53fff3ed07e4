"""What the commands that generate share: their options, sessions, and how a text ended."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..api import Model, Session
from ..engine.stream import Stream
from ..errors import Error
from ..formats.diagnose import read_json
from ..progress import notice
from ..sampling.options import CONSTRAINTS, checked_options
from ..system.files import nearest_folder
from .common import read_text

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
    if options.regex is not None:
        given["regex"] = options.regex
    if options.grammar is not None:
        given["grammar"] = read_text(options.grammar)
    checked_options(given)  # a mistake should show before the model loads
    return given


def chat_options(options: Namespace) -> dict[str, Any]:
    return sampling_options(options) | thinking_option(options)


def thinking_option(options: Namespace) -> dict[str, Any]:
    return {} if options.think is None else {"think": options.think}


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


def check_ending(options: Namespace, stream: Stream, context: int) -> None:
    done = stream.result()
    full = done.finish_reason == "length" and done.prompt_tokens + len(done.tokens) > context
    if done.finish_reason == "length" and any(getattr(options, name) is not None for name in CONSTRAINTS):
        remedy = "the context is full" if full else "raise --max-tokens"
        kind = "text" if options.json_schema is None else "JSON"
        raise Error(f"the {kind} was cut short after {len(done.tokens)} tokens; {remedy}")
    if done.finish_reason == "length" and done.reasoning and not done.text:
        notice("the model was still thinking; allow more tokens, or give --no-think")
    if full:
        notice(f"stopped at the end of the context ({context} tokens)")
