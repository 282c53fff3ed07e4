"""A sequence of tokens, and the chunks of sequences that one step computes."""

import sys
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from .prefix_index import Key, digest, salt_digest

PAGE = 32  # slots in a page. A slot holds one token's keys and values
UNLIMITED = sys.maxsize
NO_PAGE = -1  # stands in a table for a page that a sliding window has left behind


def pages_for(slots: int) -> int:
    return -(-slots // PAGE)


@dataclass(slots=True)
class PageTable:
    """Slot i is place `i % PAGE` of page `pages[i // PAGE]`."""

    pages: list[int] = field(default_factory=list)
    dropped: int = 0  # how many pages at the start a sliding window has left behind

    @property
    def held(self) -> list[int]:
        return self.pages[self.dropped :]


@dataclass(eq=False)
class Sequence:
    """Token i has slot i. Its pages can be taken away at any time, and are then computed again."""

    tokens: list[int] = field(default_factory=list)
    computed: int = 0  # how many slots have their keys and values
    tables: dict[int, PageTable] = field(default_factory=lambda: defaultdict(PageTable))  # by `PageGroup`
    digests: list[int] = field(default_factory=list)  # for each page, a hash of the tokens before it
    positions: list[int] = field(default_factory=list)  # for RoPE. If it is empty, they equal the slots
    edited: int = UNLIMITED  # the first slot that was moved by hand. From there on, no page can be reused
    # A salted sequence reuses only whole pages, and only from sequences with its salt. If reuse were exact
    # to the token, a client could work out another's prompt from it, one token at a time.
    salt: str | None = None

    @property
    def pages(self) -> list[int]:
        """Those of the first group, which in most models is the only one."""
        return self.tables[0].pages

    def key(self, index: int, stop: int) -> Key:
        """What the prefix index knows page number `index` by, counting tokens up to slot `stop`."""
        if not self.digests:
            self.digests.append(0 if self.salt is None else salt_digest(self.salt))
        while (known := len(self.digests)) <= index:
            self.digests.append(digest(self.key(known - 1, UNLIMITED)))
        return self.digests[index], *self.tokens[index * PAGE : min(stop, (index + 1) * PAGE)]


class Chunk(NamedTuple):
    """Slots `start` to `stop` of a sequence."""

    sequence: Sequence
    start: int
    stop: int
    wanted: range | list[int] = range(0)  # the slots whose logits are needed
    draft: tuple[int, ...] = ()  # guessed tokens for the last slots, which the sequence has not reached

    def accepted(self) -> int:
        """Like `stop`, but up to the first draft token that the sequence has not taken."""
        slot, tokens = self.stop - len(self.draft), self.sequence.tokens
        for token in self.draft:
            if slot == len(tokens) or tokens[slot] != token:
                break
            slot += 1
        return slot


@dataclass(eq=False)
class Batch:
    """The tokens of one step: a prompt, the newest token of many sequences, or any mix."""

    capacity: int  # in tokens
    chunks: list[Chunk] = field(default_factory=list)

    def rows(self) -> tuple[list[int], list[int], list[int], list[int]]:
        """Each row's token, position and slot, and the rows whose logits are needed."""
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        wanted: list[int] = []
        for sequence, start, stop, wanted_slots, draft in self.chunks:
            for slot in wanted_slots:
                wanted.append(len(tokens) + slot - start)
            tokens += sequence.tokens[start : stop - len(draft)]
            tokens += draft
            positions += sequence.positions[start:stop] if sequence.positions else range(start, stop)
            slots += range(start, stop)
        return tokens, positions, slots, wanted
