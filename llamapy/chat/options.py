"""What a caller may ask of a chat, and the defaults for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from ..sampling.options import Options, defaults_of


class ChatOptions(Options, total=False):
    template_variables: Annotated[Mapping[str, Any] | None, None]
    think: Annotated[bool | None, None]
    tools: Annotated[Sequence[Callable[..., Any] | Mapping[str, Any]] | None, None]
    tool_choice: Annotated[str | Callable[..., Any] | Mapping[str, Any], "auto"]
    parallel_tool_calls: Annotated[bool, True]
    continue_final_message: Annotated[bool, False]


CHAT_DEFAULTS = defaults_of(ChatOptions) | {"max_tokens": None, "temperature": 0.7}

_CONFIG_KEYS = {name: name for name in ("temperature", "top_p", "top_k", "min_p")}
_CONFIG_KEYS["repetition_penalty"] = "repeat_penalty"


def chat_defaults(generation_config: Any) -> dict[str, Any]:
    """The options that a model's makers recommend."""
    given = generation_config if isinstance(generation_config, dict) else {}
    options = {ours: given[key] for key, ours in _CONFIG_KEYS.items() if given.get(key) is not None}
    if given.get("do_sample") is False:
        options["temperature"] = 0
    return options
