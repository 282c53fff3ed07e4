"""What a caller may ask of one generation, checked before anything runs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from ..errors import Error, whole_number

MAX_LOGPROBS = 1000
MAX_BIAS = 1e30  # small enough that sums and products of a few still fit a float32


@dataclass
class Options:
    max_tokens: int | None = 256
    temperature: float = 1.0
    top_p: float = 0.9
    seed: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    top_k: int = 0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None
    score_prompt: bool = False
    skip_special_tokens: bool = True
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = whole_number("max_tokens", self.max_tokens, 0)
        if not (self.seed is None or isinstance(self.seed, Integral)):
            raise Error(f"the seed is {self.seed!r:.60}, but must be a whole number")
        if self.logprobs is not None:
            self.logprobs = whole_number("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        self.top_k = whole_number("top_k", self.top_k, 0)
        self.temperature = _number("the temperature", self.temperature, 0, 1e38)
        self.top_p, self.min_p = _number("top_p", self.top_p, 0, 1), _number("min_p", self.min_p, 0, 1)
        self.repeat_penalty = _number("repeat_penalty", self.repeat_penalty, 0.001, 1000)
        self.presence_penalty = _number("presence_penalty", self.presence_penalty, -1000, 1000)
        self.frequency_penalty = _number("frequency_penalty", self.frequency_penalty, -1000, 1000)
        self.logit_bias = _biases({} if self.logit_bias is None else self.logit_bias)
        for name in "ignore_eos", "score_prompt", "skip_special_tokens":
            if isinstance(flag := getattr(self, name), Iterable):  # the string "false" would count as true
                raise Error(f"{name} is {flag!r:.60}, but must be true or false")
        if not isinstance(self.cache_salt, str | None):
            raise Error("cache_salt must be a string")

        stop: Any = () if self.stop is None else self.stop
        self.stop = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str | dict) else [stop]
        if not all(isinstance(string, str) and string for string in self.stop):
            raise Error("each stop string must be a string, and not empty")
        if not isinstance(self.json_schema, Mapping | None):
            raise Error("the JSON schema must be an object")
        if self.stop and self.json_schema is not None:
            raise Error("a stop string could cut the JSON short; give either it or a schema")


OPTION_NAMES = [field.name for field in fields(Options)]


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
