"""What a step computes (`Batch`), and where each sequence's keys and values are (`KVCache`).

This is integer bookkeeping only. The memory behind a page number belongs to the back end.
"""

import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import Error
from .prefix_index import Key, PrefixIndex, digest, salt_digest

PAGE = 32  # slots in a page
NO_PAGE = -1
UNLIMITED = sys.maxsize


def pages_for(slots: int) -> int:
    return -(-slots // PAGE)


@dataclass(eq=False)
class Sequence:
    """Token i has slot i, which is place `i % PAGE` of page `pages[i // PAGE]`.

    The tokens are the truth: pages can be taken away at any time, and are then computed again.
    """

    tokens: list[int] = field(default_factory=list)
    computed: int = 0  # slots that have their keys and values
    pages: list[int] = field(default_factory=list)
    dropped: int = 0  # leading pages that a sliding window has left behind; they are NO_PAGE
    digests: list[int] = field(default_factory=list)  # of the tokens before each page, made on demand
    positions: list[int] = field(default_factory=list)  # for RoPE. Left empty, they are the slots
    edited: int = UNLIMITED  # from this slot on, keys and values do not follow from the tokens alone
    # With a salt it reuses only pages of that salt, and only whole ones: from a match that is exact to the
    # token, a client could work out another's prompt token by token.
    salt: str | None = None

    def key(self, index: int, stop: int) -> Key:
        """For the prefix index: page number `index`, up to slot `stop`."""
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
    wanted: range | list[int] = range(0)  # the slots among those that want logits
    guesses: tuple[int, ...] = ()  # for the last slots, whose tokens the sequence does not have yet

    def confirmed(self) -> int:
        """Where the slots end that were computed from the right tokens, as far as the sequence knows."""
        slot, tokens = self.stop - len(self.guesses), self.sequence.tokens
        for guess in self.guesses:
            if slot == len(tokens) or tokens[slot] != guess:
                break
            slot += 1
        return slot


@dataclass(eq=False)
class Batch:
    """The tokens of one step: a prompt, the newest token of many sequences, or any mix."""

    capacity: int
    chunks: list[Chunk] = field(default_factory=list)

    @classmethod
    def of(cls, sequence: Sequence) -> Batch:
        """A whole sequence, with every token's logits wanted."""
        count = len(sequence.tokens)
        return cls(count, [Chunk(sequence, 0, count, range(count))])

    def rows(self) -> tuple[list[int], list[int], list[int], list[int]]:
        """Each row's token, position and slot, and the rows that want logits."""
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        wanted: list[int] = []
        for sequence, start, stop, wanted_slots, guesses in self.chunks:
            for slot in wanted_slots:
                wanted.append(len(tokens) + slot - start)
            tokens += sequence.tokens[start : stop - len(guesses)]
            tokens += guesses
            positions += sequence.positions[start:stop] if sequence.positions else range(start, stop)
            slots += range(start, stop)
        return tokens, positions, slots, wanted


@dataclass(frozen=True)
class CacheLayer:
    """One layer's share of every page."""

    index: int
    kv_heads: int
    head_size: int
    dtype: str  # "f32" or "f16"
    window: int | None = None  # a token sees only this many slots, its own included
    allows_bf16: bool = False  # the weights are no finer than bf16, so attention's products need not be


class KVCache:
    """A page is held by one sequence or several, or idle (kept for a prompt that starts alike), or free.

    Make changes inside `with cache:`. If Ctrl-C tears one, every page is given up, and nothing wrong remains.
    """

    def __init__(self, layers: list[CacheLayer], limit: int = UNLIMITED, max_idle: int = UNLIMITED) -> None:
        self.layers, self.limit = layers, limit
        self.max_idle = max_idle  # with so many idle pages, evicting one beats taking more memory
        self.window = layers[0].window or UNLIMITED
        self.ref_counts: list[int] = []  # how many each page has. The list grows with use
        self.sequences: set[Sequence] = set()  # that hold pages
        self.reset()

    def reset(self) -> None:
        for sequence in self.sequences:
            sequence.pages, sequence.computed, sequence.dropped, sequence.digests = [], 0, 0, []
        self.sequences, self.ref_counts, self.index = set(), [0] * len(self.ref_counts), PrefixIndex()
        self.free = list(reversed(range(len(self.ref_counts))))
        self.idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self.copies: deque[tuple[int, int]] = deque()  # (from, to): the back end makes these before all else

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and not issubclass(kind, Error):
            self.reset()

    @property
    def available(self) -> int:
        """Pages that no sequence holds, made or not."""
        return self.limit - len(self.ref_counts) + len(self.free) + len(self.idle)

    @property
    def longest(self) -> int:
        """The most tokens that one sequence can have."""
        return UNLIMITED if pages_for(self.window) < self.limit else self.limit * PAGE

    def first_visible_page(self, slot: int) -> int:
        return max(slot + 1 - self.window, 0) // PAGE

    # Writing

    def pages_needed(self, chunks: Iterable[Chunk]) -> int:
        """By how many `available` falls if these are reserved."""
        new, writers = 0, Counter[int]()
        for sequence, start, stop, *_ in chunks:
            writers.update(sequence.pages[start // PAGE : pages_for(stop)])
            new += max(pages_for(stop) - len(sequence.pages), 0)
        return new + sum(min(count, self.ref_counts[page] - 1) for page, count in writers.items())

    def reserve(self, sequence: Sequence, stop: int) -> int:
        """Make the slots from `computed` to `stop` writable, as far as pages last. Returns how far."""
        self.sequences.add(sequence)
        pages, slot = sequence.pages, sequence.computed
        while slot < stop:
            index, place = divmod(slot, PAGE)
            if index == len(pages):
                if not self.available:
                    return slot
                pages.append(self._take())
            elif self.ref_counts[old := pages[index]] > 1 or self.index.length(old) > place:  # copy on write
                if self.ref_counts[old] > 1 and not self.available:
                    return slot
                self._unref(old)
                pages[index] = self._take()  # `old` again, if there is no other
                if place and pages[index] != old:
                    self.copies.append((old, pages[index]))
            slot += PAGE - place
        return stop

    def advance(self, sequence: Sequence, stop: int) -> None:
        """The slots up to `stop` now have their keys and values."""
        start, sequence.computed = sequence.computed, stop
        if stop % PAGE == 0 or stop > start + 1:  # not for every decoded token: that would only take time
            self._list(sequence, start // PAGE)

    # Sharing

    def match(self, sequence: Sequence, most: int) -> tuple[int, list[int]]:
        """How many of a sequence's first `most` tokens need no computing, and their pages."""
        most, length, pages, whole_from = min(most, sequence.edited), 0, [], 0
        for index in range(pages_for(most)):
            count, page = self.index.find(sequence.key(index, most))
            if count < PAGE and sequence.salt is not None:
                count = 0
            pages.append(page)
            if count and self.first_visible_page(index * PAGE + count) >= whole_from:
                length = index * PAGE + count
            if count < PAGE:
                whole_from = index + 1
                if self.first_visible_page(most) < whole_from:
                    break
        dropped = self.first_visible_page(length)
        return length, [NO_PAGE] * dropped + pages[dropped : pages_for(length)]

    def adopt(self, sequence: Sequence, length: int, pages: list[int]) -> None:
        """Give a sequence without pages those of `match`, or of another sequence."""
        self.sequences.add(sequence)
        sequence.computed, sequence.pages, sequence.dropped = length, list(pages), pages.count(NO_PAGE)
        for page in pages[sequence.dropped :]:
            self.ref_counts[page] += 1
            self.idle.pop(page, None)

    # Giving pages up

    def slide(self, sequence: Sequence) -> None:
        """Drop the pages that the next token cannot see. Until then, the last ones can be taken back."""
        while sequence.dropped < self.first_visible_page(sequence.computed):
            self._unref(sequence.pages[sequence.dropped])
            sequence.pages[sequence.dropped] = NO_PAGE
            sequence.dropped += 1

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Keep the first `length` slots, or none if the next token would see pages that were dropped."""
        self._list(sequence, length // PAGE)
        if self.first_visible_page(length) < sequence.dropped:
            length = 0
        tail = sequence.pages[max(pages_for(length), sequence.dropped) :]
        for page in reversed(tail):  # so that the end is evicted first
            self._unref(page)
        del sequence.pages[pages_for(length) :], sequence.digests[length // PAGE + 1 :]
        sequence.computed = min(sequence.computed, length)
        if not sequence.pages:
            sequence.dropped = 0
            self.sequences.discard(sequence)

    def release(self, sequence: Sequence, reusable: bool = True) -> None:
        pages = sequence.pages[sequence.dropped :]
        self.rewind(sequence, 0)
        for page in () if reusable else pages:
            self._forget(page)

    # Single pages

    def _list(self, sequence: Sequence, first_page: int) -> None:
        stop = min(sequence.computed, sequence.edited)
        for index in range(max(first_page, sequence.dropped), pages_for(stop)):
            if self.index.length(page := sequence.pages[index]) < min(stop - index * PAGE, PAGE):
                self._forget(self.index.add(sequence.key(index, stop), page))

    def _take(self) -> int:
        if not self.free:
            if len(self.ref_counts) == self.limit or len(self.idle) > self.max_idle:
                self._forget(next(iter(self.idle)))
            else:
                self.free.append(len(self.ref_counts))
                self.ref_counts.append(0)
        page = self.free.pop()
        self.ref_counts[page] = 1
        return page

    def _unref(self, page: int) -> None:
        self.ref_counts[page] -= 1
        if not self.ref_counts[page]:
            if self.index.length(page):
                self.idle[page] = None
            else:
                self.free.append(page)

    def _forget(self, page: int | None) -> None:
        """Free a page if it is idle."""
        if page is not None and page in self.idle:
            self.index.remove(page)
            del self.idle[page]
            self.free.append(page)
