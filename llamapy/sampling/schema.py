"""A JSON schema as a part of a grammar."""

import json
from collections.abc import Mapping
from operator import length_hint
from typing import Any

from ..errors import Error
from ..system.nesting import check_nesting, levels

# On one line, as `json.dumps` writes: given a choice of white space, a small model may write nothing else.
_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_STRICT: Any = {"lenient": False, "coerce_one_of": False}

# llguidance follows references and properties by recursion, and a full stack ends the process.
MAX_DEPTH = 1500  # levels
PROPERTIES_PER_LEVEL = 10


def json_rule(schema: Mapping[str, Any]) -> str:
    """A schema, as a part of a grammar in llguidance's dialect of Lark."""
    checked = checked_schema(schema)
    if not isinstance(settings := schema.get("x-guidance", {}), dict):
        raise Error("the JSON schema is not valid: x-guidance must be an object")
    return "%json " + json.dumps(checked | {"x-guidance": _STYLE | settings | _STRICT})


def checked_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    """In the terms that llguidance follows, and without annotations."""
    from .schema_rewriting import rewritten  # slow to import

    try:
        check_nesting(schema)
        plain = json.loads(json.dumps(dict(schema), allow_nan=False))
        checked = rewritten(plain)
    except (TypeError, ValueError) as error:
        raise Error(f"the JSON schema is not valid JSON ({error})") from None
    if _deepest_recursion(plain) > MAX_DEPTH:
        raise Error("the JSON schema has too many references or properties; make it smaller")
    return checked


def _deepest_recursion(schema: Mapping[str, Any]) -> float:
    """An upper bound. The worst chain of references visits each target once, from its deepest referrer."""
    deepest: dict[tuple[str, int], int] = {}
    properties, rebased = 0, False
    for depth, level in enumerate(levels(schema), 1):
        objects = [value for value in level if isinstance(value, Mapping)]
        # Below a part with an id of its own, references that read the same may have different targets.
        rebased |= depth > 1 and any(isinstance(one.get("$id", one.get("id")), str) for one in objects)
        referring = [one for one in objects if isinstance(one.get("$ref"), str)]
        deepest |= {(one["$ref"], id(one) if rebased else 0): depth for one in referring}
        properties += sum(max(length_hint(x.get(key)) for key in ("properties", "required")) for x in objects)
    return sum(deepest.values()) + properties / PROPERTIES_PER_LEVEL
