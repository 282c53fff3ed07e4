"""A limit on how deeply JSON may nest.

Where Python's parser gives up depends on its version and on the thread's stack, and code that walks
the result by recursion gives up much sooner. So the limit is our own.
"""

import json
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

MAX_NESTING = 200  # lists and objects inside each other, as in the server's parser


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"nested too deeply: the limit is {MAX_NESTING} levels")


def parse_json(text: str | bytes) -> Any:
    """Raises `ValueError`, as `json.loads` does."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise TooDeep from None
    check_nesting(value)
    return value


def check_nesting(value: Any) -> None:
    for _ in levels(value):
        pass


def levels(value: Any) -> Iterator[list[Any]]:
    """The lists and objects at each depth, from the outside in."""
    items = [value]
    for depth in range(MAX_NESTING + 1):
        # Each only once, or a Python object that holds itself twice would double at every level.
        level = list({id(item): item for item in items if _is_container(item)}.values())
        if not level:
            return
        if depth < MAX_NESTING:
            yield level
        items = list(chain.from_iterable(x.values() if isinstance(x, Mapping) else x for x in level))
    raise TooDeep


def _is_container(item: Any) -> bool:
    return not isinstance(item, (int, str)) and isinstance(item, (list, tuple, Mapping))  # the first is quick
