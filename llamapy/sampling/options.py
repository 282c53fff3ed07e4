"""What a caller may ask of one generation, checked before anything runs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Annotated, Any, TypedDict

from ..errors import Error, whole_number

MAX_LOGPROBS = 1000
MAX_BIAS = 1e30  # small enough that sums and products of a few still fit a float32


class Options(TypedDict, total=False):
    """Each with its type and its default. Callers may give them by position, so new ones go at the end."""

    max_tokens: Annotated[int | None, 256]
    temperature: Annotated[float, 1.0]
    top_p: Annotated[float, 0.9]
    seed: Annotated[int | None, None]
    stop: Annotated[str | Sequence[str], ()]
    ignore_eos: Annotated[bool, False]
    top_k: Annotated[int, 0]
    min_p: Annotated[float, 0.0]
    repeat_penalty: Annotated[float, 1.0]
    presence_penalty: Annotated[float, 0.0]
    frequency_penalty: Annotated[float, 0.0]
    logit_bias: Annotated[Mapping[int, float] | None, None]
    logprobs: Annotated[int | None, None]
    json_schema: Annotated[Mapping[str, Any] | type | None, None]
    score_prompt: Annotated[bool, False]
    skip_special_tokens: Annotated[bool, True]
    cache_salt: Annotated[str | None, None]
    regex: Annotated[str | None, None]
    grammar: Annotated[str | None, None]


def defaults_of(options: type) -> dict[str, Any]:
    return {name: hint.__metadata__[0] for name, hint in options.__annotations__.items()}


DEFAULTS = defaults_of(Options)
CONSTRAINTS = {"json_schema": "JSON schema", "regex": "regex", "grammar": "grammar"}
_RANGES = {"temperature": (0, 1e38), "top_p": (0, 1), "min_p": (0, 1), "repeat_penalty": (0.001, 1000)}
_RANGES |= {"presence_penalty": (-1000, 1000), "frequency_penalty": (-1000, 1000)}


def by_name(arguments: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    positional = dict(zip(DEFAULTS, arguments, strict=False))
    if len(positional) < len(arguments):
        raise TypeError("there are more arguments than options")
    return dict(**positional, **options)


def checked_options(given: Mapping[str, Any], defaults: Mapping[str, Any] = DEFAULTS) -> Any:
    """With every option there, and each in one form."""
    if unknown := given.keys() - defaults.keys():
        raise TypeError(f"there is no option {min(unknown)!r}; there are {', '.join(defaults)}")
    options = {**defaults, **given}
    for name, high in ("max_tokens", None), ("logprobs", MAX_LOGPROBS):
        if options[name] is not None:
            options[name] = whole_number(name, options[name], 0, high)
    if not isinstance(seed := options["seed"], Integral | None):
        raise Error(f"the seed is {seed!r:.60}, but must be a whole number")
    options["top_k"] = whole_number("top_k", options["top_k"], 0)
    for name, limits in _RANGES.items():
        options[name] = _number("the temperature" if name == "temperature" else name, options[name], *limits)
    options["logit_bias"] = _biases({} if options["logit_bias"] is None else options["logit_bias"])
    for name in "ignore_eos", "score_prompt", "skip_special_tokens":
        check_flag(name, options[name])
    for name in "cache_salt", "regex", "grammar":
        if not isinstance(options[name], str | None):
            raise Error(f"{name} must be a string")

    stop = () if options["stop"] is None else options["stop"]
    options["stop"] = (
        list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str | dict) else [stop]
    )
    if not all(isinstance(string, str) and string for string in options["stop"]):
        raise Error("each stop string must be a string, and not empty")
    if not (
        isinstance(schema := options["json_schema"], Mapping | type | None) or hasattr(schema, "__args__")
    ):
        raise Error("the JSON schema must be an object")
    constraints = [kind for name, kind in CONSTRAINTS.items() if options[name] is not None]
    if len(constraints) > 1:
        raise Error(f"give either a {constraints[0]} or a {constraints[1]}")
    if options["stop"] and constraints:
        raise Error(f"a stop string could cut the text short; give either it or a {constraints[0]}")
    return options


def check_flag(name: str, flag: Any) -> None:
    if isinstance(flag, Iterable):  # the string "false" would count as true
        raise Error(f"{name} is {flag!r:.60}, but must be true or false")


def _number(name: str, value: Any, low: float, high: float) -> float:
    number: Any = value
    if not (isinstance(value, Real) and low <= number <= high):
        raise Error(f"{name} is {value!r:.60}, but must be a number from {low:g} to {high:g}")
    return float(value)


def _biases(given: Any) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise Error("logit_bias must map token ids to numbers")
    biases = {}
    for key, bias in given.items():
        in_json = isinstance(key, str) and key.isdecimal() and len(key) < 20  # JSON's keys are always strings
        token = whole_number("a token in logit_bias", int(key) if in_json else key, 0)
        biases[token] = bias if bias == -math.inf else _number("a logit bias", bias, -MAX_BIAS, MAX_BIAS)
    return biases
