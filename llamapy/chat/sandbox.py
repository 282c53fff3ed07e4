"""The Jinja environment in which a model's template runs, as in `transformers`. See also `isolation.py`."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_PROMPT_LENGTH = 64 << 20  # characters; a template that writes more is broken


def check(source: str) -> None:
    _compiled(source)


def render(source: str, variables: dict[str, Any]) -> str:
    parts, length = [], 0
    for part in _compiled(source).generate(variables):
        parts.append(part)
        if (length := length + len(part)) > MAX_PROMPT_LENGTH:
            raise OverflowError(f"the prompt has over {MAX_PROMPT_LENGTH:,} characters")
    return "".join(parts)


class _GenerationTag(Extension):
    """`{% generation %}` marks replies for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@lru_cache(maxsize=16)
def _compiled(source: str) -> Template:
    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **style: Any) -> str:
        """Jinja's own filter escapes for HTML."""
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **style)

    extensions: list[Any] = [_GenerationTag, "jinja2.ext.loopcontrols"]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = to_json
    sandbox.globals["raise_exception"] = raise_exception
    sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return sandbox.from_string(source)
