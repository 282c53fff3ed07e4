"""Python's types and functions as JSON schemas, and JSON as their values, by way of pydantic."""

from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from ..errors import Error
from ..system.nesting import levels


class _ForPrompts(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # it would only repeat the name, in every prompt

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value  # models are used to the type coming first


def schema_of_type(kind: Any) -> dict[str, Any]:
    """For a function, the schema of its arguments."""
    try:
        schema = TypeAdapter(kind).json_schema(schema_generator=_ForPrompts)
    except (PydanticUserError, NameError, TypeError) as error:
        name, cause = getattr(kind, "__name__", kind), str(error).partition("\n")[0]
        raise Error(f"{name!s:.60} has no JSON schema: {cause:.200}") from None
    for part in [x for level in levels(schema) for x in level if isinstance(x, dict)]:
        if part.get("type") == "object" and "properties" in part:
            part.setdefault("additionalProperties", False)  # or the model could go on with fields of its own
    return schema


def parse_as(kind: Any, text: str) -> Any:
    try:
        return TypeAdapter(kind).validate_json(text)
    except ValidationError as error:  # by a validator, which a schema cannot express
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the whole"
        raise Error(f"the reply is no valid {error.title}: {place}: {first['msg']}") from error
