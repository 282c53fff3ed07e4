"""The exceptions that a caller can cause, and the checks on numbers that raise them."""

import sys
from dataclasses import fields
from numbers import Integral
from typing import Any


class Error(Exception):
    """Bad input. The message is one line that names the cause and, where there is one, the remedy."""


class BadOption(Error):
    """For a front end that tells its caller which option is at fault."""

    def __init__(self, option: str, cause: str) -> None:
        super().__init__(option, cause)
        self.option = option

    def __str__(self) -> str:
        return ": ".join(self.args)


class CacheFull(Error):
    """The KV cache has too few free pages."""


class FileChanged(Error):
    """Another program has written over a file that is mapped into memory."""


class PromptTooLong(Error):
    """The context does not hold it."""


def missing_extra(feature: str, extra: str, library: str) -> Error:
    """For a library that has no build beyond Python 3.14."""
    remedy = f"in llamapy's folder, run: pip install '.[{extra}]'"
    if sys.version_info >= (3, 15):
        return Error(f"{feature} needs Python 3.14, as {library} has no later build; with that, {remedy}")
    return Error(f"{feature} needs the [{extra}] extra; {remedy}")


def check_fields(settings: Any) -> None:
    """A dataclass's settings must be of their declared types, and its numbers positive."""
    for field in fields(settings):
        value = getattr(settings, field.name)
        whole = field.type is int or (field.type == int | None and value is not None)
        if whole and not (type(value) is int and 0 < value < 2**31):
            raise Error(f"{field.name} is {value!r:.60}, but must be a positive whole number")
        if field.type is bool and type(value) is not bool:
            raise Error(f"{field.name} is {value!r:.60}, but must be true or false")
        if field.type == tuple[int, ...] and not all(type(x) is int for x in value):
            raise Error(f"{field.name} is {value!r:.60}, but must be a list of whole numbers")
        if (field.type is float or (field.type == float | None and value is not None)) and not is_positive(
            value
        ):
            raise Error(f"{field.name} is {value!r:.60}, but must be a positive number")


def is_positive(value: Any) -> bool:
    """It must also be a number that float32 can hold."""
    return type(value) in (int, float) and 1e-37 < value < 1e38


def whole_number(name: str, value: Any, low: int, high: int | None = None) -> int:
    if not isinstance(value, Integral) or int(value) < low or (high is not None and int(value) > high):
        allowed = f"from {low} up" if high is None else f"from {low} to {high}"
        raise Error(f"{name} is {value!r:.60}, but must be a whole number {allowed}")
    return int(value)
