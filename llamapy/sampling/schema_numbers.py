"""A schema's numbers, in the forms that llguidance gets right.

It reads each as a float, and not always the nearest one if there are over 15 digits. It then needs the whole
part to fit 64 bits. And it lets some exclusive bounds themselves through.
"""

import math
from collections.abc import Mapping
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any, TypeGuard

from ..errors import Error
from ..system.nesting import levels

MAX_NUMBER = 922 * 10**16  # just under 2**63
_UPWARDS = Context(prec=15, rounding=ROUND_CEILING)
_ABOVE_ZERO = 1e-22


def check_constants(schema: dict[str, Any]) -> None:
    for key in schema.keys() & {"const", "enum"}:
        for level in levels([schema[key]]):
            for value in (x for one in level for x in (one.values() if isinstance(one, Mapping) else one)):
                if _is_number(value) and (abs(value) > MAX_NUMBER or _as_read(value) != value):
                    raise Error(f"the JSON schema's {key} has too many digits in {value!s:.60}; use a string")


def rewrite_bounds(schema: dict[str, Any]) -> None:
    """Each end becomes one inclusive bound, which moves inwards if it must."""
    for inclusive, exclusive, sign in ("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive):  # as in draft 4
            schema[exclusive] = schema.pop(inclusive, False)
        given = {key: sign * schema.pop(key) for key in (inclusive, exclusive) if _is_number(schema.get(key))}
        if not given:
            continue
        if max(given.values()) >= MAX_NUMBER:
            raise Error(f"the JSON schema's {max(given, key=given.__getitem__)} is too far from zero")
        bound = sign * max(_least_allowed(value, key == exclusive) for key, value in given.items())
        # Under a maximum of 0.25, llguidance would not let a number end at 0.2.
        if sign * bound < 0 and schema.get("type") != "integer" and (shorter := _truncations(bound)):
            schema["allOf"] = [*schema.get("allOf", ()), {"anyOf": [{inclusive: bound}, {"enum": shorter}]}]
        else:
            schema[inclusive] = bound


def _least_allowed(bound: float, exclusive: bool) -> float:
    exact = Decimal(repr(max(bound, -MAX_NUMBER)))
    if abs(bound) >= 2**53:  # by a whole step, since reading it rounds again
        return int(_UPWARDS.next_plus(_UPWARDS.plus(exact)))
    if abs(bound) >= 10**14:
        return math.floor(bound) + 1 if exclusive else math.ceil(bound)
    if exclusive:
        return float(_UPWARDS.next_plus(exact)) if bound else _ABOVE_ZERO
    return float(_UPWARDS.plus(exact)) if isinstance(bound, float) else bound


def _truncations(number: float) -> list[float]:
    """To each count of decimals that a model is likely to stop at."""
    whole, _, decimals = f"{Decimal(repr(number)):f}".partition(".")
    return [float(f"{whole}.{decimals[:count]}") for count in range(1, min(len(decimals), 7))]


def _as_read(number: float) -> float:
    """llguidance's parser rounds the digits, and then scales them."""
    exact = Decimal(repr(number))
    places = min(-int(exact.as_tuple().exponent), 308)
    return float(exact.scaleb(places)) / 10.0**places if places > 0 else float(number)


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float)
