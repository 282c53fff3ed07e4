"""From a JSON schema as people and libraries write it, to one that llguidance follows exactly.

The result allows no value that the original forbids. What cannot be said in llguidance's terms stays as
it is, and is then refused by name.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any
from urllib.parse import unquote

from ..system.nesting import levels
from .schema_numbers import check_constants, rewrite_bounds

_DATA = {"const", "enum", "required", "dependentRequired", "type"}  # keywords that hold no schema
_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "dependencies"}
_NAMED_SCHEMAS |= {"$defs", "definitions"}
_KEYWORDS = {
    *_DATA,
    *_NAMED_SCHEMAS,
    *("$schema", "$id", "id", "$anchor", "$ref", "$dynamicRef", "$recursiveRef"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
    *("contains", "minContains", "maxContains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "minProperties", "maxProperties"),
}  # any other only annotates
_FORMATS = "date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"
_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"


def rewritten(root: Mapping[str, Any]) -> Any:
    objects = (item for level in levels(root) for item in level if isinstance(item, Mapping))
    references = (one["$ref"] for one in objects if isinstance(one.get("$ref"), str))
    kept = _KEYWORDS | {step for reference in references for step in _steps(reference)}

    def rewrite(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(rewrite, value))
        if not isinstance(value, Mapping):
            return value
        schema: dict[str, Any] = {}
        for key, inner in value.items():
            if key in _NAMED_SCHEMAS and isinstance(inner, Mapping):
                schema[key] = {name: rewrite(one) for name, one in inner.items()}
            elif key in kept:
                schema[key] = inner if key in _DATA else rewrite(inner)
        _drop_what_says_nothing(schema)
        check_constants(schema)
        rewrite_bounds(schema)
        if "propertyNames" in schema and not schema.keys() & {"properties", "patternProperties"}:
            _spell_out_names(schema, rewrite(_followed(value["propertyNames"], root)))
        if "oneOf" in schema and "type" not in schema and "$ref" in str(schema["oneOf"]):
            # This forbids nothing, but makes llguidance follow the references to see that they are disjoint.
            schema = {"type": ["object", "array", "string", "number", "boolean", "null"]} | schema
        return False if schema == {"not": {}} and value is not root else schema

    return rewrite(root)


def _steps(reference: str) -> list[str]:
    steps = unquote(reference.partition("#")[2]).split("/")[1:]
    return [step.replace("~1", "/").replace("~0", "~") for step in steps]


def referred_to(reference: str, root: Any) -> Any:
    """None if it does not lead to a part of this schema."""
    with suppress(LookupError, TypeError):
        if reference == "#" or reference.startswith("#/"):
            return reduce(getitem, _steps(reference), root)
    return None


def _followed(schema: Any, root: Any) -> Any:
    match schema:
        case {"$ref": str(reference)} if len(schema) == 1 and reference.startswith("#/$defs/"):
            target = referred_to(reference, root)
            return schema if not isinstance(target, Mapping) or "propertyNames" in str(target) else target
    return schema


def _drop_what_says_nothing(schema: dict[str, Any]) -> None:
    if isinstance(schema.get("format"), str) and schema["format"] not in _FORMATS:
        del schema["format"]
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]


def _spell_out_names(schema: dict[str, Any], names: Any) -> None:
    """`propertyNames`, as the properties or the pattern that it allows."""
    if names is True:
        names = {}
    if not isinstance(names, dict) or names.pop("type", "string") != "string":
        return
    values = schema.get("additionalProperties", True)
    if "pattern" in names:
        names.pop("format", None)
    match names:
        case {"enum": list(allowed)} if len(names) == 1:
            schema["properties"] = {name: values for name in allowed if isinstance(name, str)}
        case {"const": str(name)} if len(names) == 1:
            schema["properties"] = {name: values}
        case {"pattern": str(pattern)} if len(names) == 1:
            schema["patternProperties"] = {pattern: values}
        case {"format": "uuid"} if len(names) == 1:
            schema["patternProperties"] = {_UUID: values}
        case _ if names and names.keys() <= {"minLength", "maxLength"}:
            lengths = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
            schema["patternProperties"] = {rf"^[\s\S]{{{lengths}}}$": values}
        case _ if names:
            return
    del schema["propertyNames"]
    if names:
        schema["additionalProperties"] = False
