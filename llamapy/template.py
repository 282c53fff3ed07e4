"""From chat messages to token ids, by the model's own Jinja template, as `transformers` renders it."""

import json
import re
import secrets
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .errors import Error
from .nesting import TooDeep, check_nesting
from .tokenizer import Tokenizer

LONGEST_PROMPT = 64 << 20  # characters; a template that writes more is broken

# What run.c writes in its chat mode.
LLAMA_2 = """
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- for message in messages[1 if messages[0].role == 'system' else 0:] %}
    {%- if message.role == 'user' %}
        {{- bos_token + '[INST] ' }}
        {{- '<<SYS>>\\n' + system + '\\n<</SYS>>\\n\\n' if system and loop.first }}
        {{- message.content + ' [/INST]' }}
    {%- elif message.role == 'assistant' %}
        {{- ' ' + message.content + eos_token }}
    {%- else %}
        {{- raise_exception('only the first message may be from another than user or assistant') }}
    {%- endif %}
{%- endfor %}"""


class ChatTemplate:
    def __init__(self, source: Any, tokenizer: Tokenizer) -> None:
        """`source` is a template, or a list of named ones."""
        self._tokenizer = tokenizer
        try:
            named = (
                {"default": source} if isinstance(source, str) else {t["name"]: t["template"] for t in source}
            )
            self._plain = _sandbox().from_string(named["default"])
            self._with_tools = (
                _sandbox().from_string(named["tool_use"]) if "tool_use" in named else self._plain
            )
        except Exception as error:
            raise Error(f"the model's chat template is damaged ({_one_line(error)})") from None

        # While the template runs, a control token that a message spells is replaced by a number. No one can
        # guess it, and no filter changes it.
        self._mark = mark = str(secrets.randbits(80)).zfill(25)
        self._marked = re.compile(rf"{mark}(\d+?){mark}")
        self._control = tokenizer.control_pattern

    def render(self, messages: list[Any], variables: Mapping[str, Any]) -> str:
        ends = {"bos_token": self._tokenizer.bos_id, "eos_token": self._tokenizer.eos_id}
        context = {name: self._tokenizer.spelling(token) for name, token in ends.items() if token is not None}
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        template, parts, length = self._with_tools if variables.get("tools") else self._plain, [], 0
        try:
            for part in template.generate({**defaults, **context, **variables, "messages": messages}):
                parts.append(part)
                if (length := length + len(part)) > LONGEST_PROMPT:
                    raise OverflowError(f"the prompt has over {LONGEST_PROMPT:,} characters")
        except Exception as error:  # a template can cause any
            raise Error(f"the chat template refuses these messages: {_one_line(error)}") from None
        return "".join(parts)

    def encode(self, messages: list[Any], variables: Mapping[str, Any], most: int) -> list[int] | None:
        """None if there are far more than `most` tokens. The template writes BOS, if there is one."""
        try:
            check_nesting([messages, variables])
        except TooDeep as error:
            raise Error(f"the messages are {error}") from None
        text = self.render(self._hidden(messages), self._hidden(variables))
        tokenizer, control = self._tokenizer, self._tokenizer.control_tokens
        if tokenizer.far_exceeds(self._marked.sub("?", text), most):
            return None

        # Encode in as few pieces as can be: how a tokenizer treats text may depend on the tokens around it.
        tokens, pending = list[int](), ""
        for index, part in enumerate(self._control.split(text)):
            if index % 2 and not tokenizer.reads_control_tokens:
                tokens += [*tokenizer.encode(pending), control[part]]
                pending = ""
            elif self._mark in part:
                typed = self._marked.sub(lambda match: tokenizer.spelling(int(match[1])), part)
                tokens += tokenizer.encode(pending) + tokenizer.encode_plain(typed)
                pending = ""
            else:
                pending += part
        return tokens + tokenizer.encode(pending)

    @cached_property
    def end_of_turn(self) -> set[int]:
        """The control token that the template writes after a reply. Not every model's settings list it."""
        turn = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": self._mark}]
        try:
            text = self.render(turn, {"add_generation_prompt": False})
        except Error:
            return set()
        end = self._control.match(text.partition(self._mark)[2].lstrip())
        return {self._tokenizer.control_tokens[end[0]]} if end else set()

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, str):
            ids = self._tokenizer.control_tokens
            return self._control.sub(lambda match: f"{self._mark}{ids[match[0]]}{self._mark}", value)
        if isinstance(value, Mapping):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hidden(item) for item in value]
        if not isinstance(value, int | float | None):  # a template could call an object's methods
            raise Error(f"messages may hold only what JSON can, and not a {type(value).__name__}")
        return value


class _GenerationTag(Extension):
    """`{% generation %}` marks replies for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _sandbox() -> ImmutableSandboxedEnvironment:
    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **style: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **style)  # Jinja's own filter escapes for HTML

    extensions: list[Any] = [_GenerationTag, "jinja2.ext.loopcontrols"]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = to_json
    sandbox.globals |= {
        "raise_exception": raise_exception,
        "strftime_now": lambda format: datetime.now().strftime(format),
    }
    return sandbox


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
