"""The tools that a caller offers, and which of them the reply may or must call."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...errors import BadOption

NAME = r"[\w.-]{1,64}"
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(NamedTuple):
    function: dict[str, Any]  # its name, description and parameters, as OpenAI has them
    strict: bool  # arguments are held to the parameters' schema; otherwise they are any JSON object

    @classmethod
    def of(cls, given: Any) -> Tool:
        if callable(given):
            from ...sampling.python_types import schema_of_type  # slow to import

            named = {"name": getattr(given, "__name__", None), "description": inspect.getdoc(given) or ""}
            given = named | {"parameters": schema_of_type(given), "strict": True}
        elif isinstance(given, Mapping):
            given = given.get("function", given)
        if not isinstance(given, Mapping):
            raise BadOption("tools", "each must be a function, or a dict as OpenAI has it")
        function = {"name": None, "description": "", "parameters": NO_PARAMETERS}
        function |= {key: value for key, value in given.items() if value is not None}
        name, parameters = function["name"], function["parameters"]
        if not (isinstance(name, str) and re.fullmatch(NAME, name)):
            raise BadOption(
                "tools", f"the name {name!r:.80} must be 1 to 64 letters, digits, '_', '-' or '.'"
            )
        if not (isinstance(parameters, Mapping) and parameters.get("type", "object") == "object"):
            raise BadOption("tools", f"the parameters of {name} must be named, as an object's properties are")
        strict = bool(function.pop("strict", False))
        return cls(function, strict)

    @property
    def parameters(self) -> dict[str, Any]:
        return {"type": "object", **self.function["parameters"]}


class Offer(NamedTuple):
    listed: list[dict[str, Any]]  # for the prompt
    callable: dict[str, Tool]  # by name
    required: bool  # the reply must be calls
    parallel: bool  # it may have several

    @classmethod
    def of(cls, given: Any, choice: Any, parallel: bool) -> Offer | None:
        """None if the reply is to call nothing. The model then sees no tools."""
        if not isinstance(given, list | tuple):
            raise BadOption("tools", "must be a list")
        tools = {tool.function["name"]: tool for tool in map(Tool.of, given)}
        if len(tools) < len(given):
            raise BadOption("tools", "two have the same name")
        match choice:
            case "none" | "auto" | "required":
                mode, chosen = choice, list(tools)
            case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(chosen)}}:
                pass
            case _:
                mode, chosen, parallel = "required", [choice], False
        names = [one if isinstance(one, str) else _chosen_name(one) for one in chosen]
        if mode not in ("none", "auto", "required"):
            raise BadOption("tool_choice", "the mode must be 'auto' or 'required'")
        if missing := set(names) - tools.keys():
            raise BadOption("tool_choice", f"{min(missing):.80} is not among the `tools`")
        if mode == "required" and not names:
            raise BadOption("tool_choice", "a call is required, but there are no `tools`")
        if mode == "none" or not names:
            return None
        listed = [{"type": "function", "function": tool.function} for tool in tools.values()]
        held = {name: Tool(tools[name].function, tools[name].strict or mode == "required") for name in names}
        return cls(listed, held, mode == "required", parallel)


def _chosen_name(choice: Any) -> str:
    match choice:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
        case _ if callable(choice):
            return getattr(choice, "__name__", "")
    raise BadOption("tool_choice", "must be 'none', 'auto', 'required', a function or the allowed tools")
