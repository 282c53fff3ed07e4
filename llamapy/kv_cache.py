"""What a step computes (`Batch`), and where each sequence's keys and values are (`KVCache`).

This is integer bookkeeping only. The memory behind a page number belongs to the back end.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

PAGE = 32  # positions in a page


class Entry(NamedTuple):
    token: int
    position: int
    sequence: int
    wants_logits: bool


@dataclass(eq=False)
class Batch:
    """The tokens of one step: a prompt, the newest token of many sequences, or any mix."""

    capacity: int
    entries: list[Entry] = field(default_factory=list)


@dataclass(frozen=True)
class CacheLayer:
    """One layer's share of every page."""

    index: int
    kv_heads: int
    head_size: int
    dtype: str  # "f32" or "f16"
    window: int | None = None  # a token sees only this many positions, its own included


@dataclass(eq=False)
class KVCache:
    """Position p of a sequence lives in slot `p % PAGE` of page `tables[sequence][p // PAGE]`."""

    layers: list[CacheLayer]
    tables: dict[int, list[int]] = field(default_factory=dict)
    free_pages: list[int] = field(default_factory=list)
    page_count: int = 0  # grows with use

    def reserve(self, sequence: int, length: int) -> None:
        """Give a sequence the pages for `length` positions."""
        table = self.tables.setdefault(sequence, [])
        while len(table) * PAGE < length:
            if not self.free_pages:
                self.page_count += 1
                self.free_pages.append(self.page_count - 1)
            table.append(self.free_pages.pop())

    def release(self, sequence: int) -> None:
        self.free_pages += reversed(self.tables.pop(sequence, []))
