"""Writing grammars in llguidance's dialect of Lark. Schemas, regexes and tool calls all become one."""

import json
from collections.abc import Iterable, Mapping

from ..errors import Error
from .options import Options
from .schema import json_rule

MAX_GRAMMAR_LENGTH = 32 << 20  # characters
ANY_TEXT = "/(?s:.*)/"


class Grammar:
    """Collects rules, and names them."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._count = self._length = 0

    def name(self, prefix: str = "rule") -> str:
        self._count += 1
        return f"{prefix}_{self._count}"

    def define(self, name: str, body: str, attributes: str = "") -> str:
        self._lines.append(f"{name}{attributes}: {body}")
        self._length += len(body)
        if self._length > MAX_GRAMMAR_LENGTH:
            raise Error(f"the grammar would have over {MAX_GRAMMAR_LENGTH:,} characters; make it smaller")
        return name

    def rule(self, body: str) -> str:
        return self.define(self.name(), body)

    def terminal(self, body: str) -> str:
        """A regular part, which is matched as far as it goes."""
        return self.define(self.name("TERMINAL"), body)

    def lazy(self, body: str) -> str:
        """A regular part that ends as soon as it matches, as free text does at a closing tag."""
        return self.define(self.name(), body, "[lazy]")

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def answer_rule(options: Options) -> str | None:
    """The body of the rule that the caller wants the text to follow."""
    if not isinstance(schema := options["json_schema"], Mapping | None):
        from .python_types import schema_of_type  # slow to import

        schema = schema_of_type(schema)
    if schema is not None:
        return json_rule(schema)
    if (regex := options["regex"]) is not None:
        from llguidance import regex_to_lark

        return f"/{regex_to_lark(_valid(regex), use_ascii='d')}/" if regex else '""'
    return None if options["grammar"] is None else f"%lark {{ {_valid(options['grammar'])}\n}}"


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()
