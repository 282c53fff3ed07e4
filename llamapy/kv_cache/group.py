"""The pages of one kind of layer: who has which, and which are kept for prompts that start alike."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from .batch import NO_PAGE, PAGE, UNLIMITED, Chunk, PageTable, Sequence, pages_for
from .prefix_index import PrefixIndex


@dataclass(frozen=True)
class CacheLayer:
    """What one layer keeps in every page."""

    index: int
    kv_heads: int
    head_size: int
    dtype: str  # "f32" or "f16"
    window: int | None = None  # a token sees only this many slots, its own included
    allows_bf16: bool = False  # the weights have no more precision than bf16, so attention may use that
    quantized: bool = False  # pages hold q8_0. Numbers still come and go as `dtype`

    @property
    def name(self) -> str:
        return f"layers.{self.index}.kv_cache"


class PageGroup:
    """A page holds the keys and values of all the group's layers, which have one window and one shape.

    It is in use by some sequences, or idle (kept in case a new prompt starts alike), or free.
    """

    def __init__(self, number: int, layers: list[CacheLayer], limit: int, max_idle: int) -> None:
        self.number = number  # of the group, and of its table in each sequence
        self.layers, self.window, self.limit = layers, layers[0].window or UNLIMITED, limit  # in pages
        self.max_idle = max_idle  # with more idle pages than this, evict one before taking new memory
        self.ref_counts: list[int] = []  # how many sequences use each page. New pages are appended
        self.reset()

    def reset(self) -> None:
        self.ref_counts, self.index = [0] * len(self.ref_counts), PrefixIndex()
        self.free = list(reversed(range(len(self.ref_counts))))
        self.idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self.copies: deque[tuple[int, int]] = deque()  # (from, to): pages that the back end has yet to copy

    @property
    def available(self) -> int:
        """How many more pages sequences could get."""
        return self.limit - len(self.ref_counts) + len(self.free) + len(self.idle)

    @property
    def longest(self) -> int:
        """The most tokens that one sequence can have."""
        return UNLIMITED if pages_for(self.window) < self.limit else self.limit * PAGE

    def first_visible_page(self, slot: int) -> int:
        return max(slot + 1 - self.window, 0) // PAGE

    # Writing

    def pages_needed(self, chunks: Iterable[Chunk]) -> int:
        """How many of the available pages these chunks would take."""
        new, writers = 0, Counter[int]()
        for sequence, start, stop, *_ in chunks:
            table = sequence.tables[self.number]
            writers.update(table.pages[max(start // PAGE, table.dropped) : pages_for(stop)])
            new += max(pages_for(stop) - len(table.pages), 0)
        return new + sum(min(count, self.ref_counts[page] - 1) for page, count in writers.items())

    def pages_for_prompt(self, length: int, matched: list[int], step: int) -> int:
        """The most that it takes, read `step` tokens at a time, without those that others hold for it."""
        shared = sum(page >= 0 and self.ref_counts[page] > 0 for page in matched[:-1])
        return min(pages_for(length) - shared, pages_for(self.window + step) + 1)

    def reserve(self, sequence: Sequence, start: int, stop: int) -> int:
        """Get pages to write these slots in. Returns `stop`, or less if the pages run out."""
        pages, slot = sequence.tables[self.number].pages, start
        while slot < stop:
            index, place = divmod(slot, PAGE)
            if index == len(pages):
                if not self.available:
                    return slot
                pages.append(self._allocate())
            elif self.ref_counts[old := pages[index]] > 1 or self.index.length(old) > place:  # copy on write
                if self.ref_counts[old] > 1 and not self.available:
                    return slot
                self._unref(old)
                pages[index] = self._allocate()  # this may be `old` again, if no other is left
                if place and pages[index] != old:
                    self.copies.append((old, pages[index]))
            slot += PAGE - place
        return stop

    # Prefix reuse

    def match(self, sequence: Sequence, stop: int) -> tuple[int, list[int]]:
        """How many of a sequence's first `stop` tokens are in the cache already, and in which pages."""
        stop, length, pages = min(stop, sequence.edited), 0, []
        after_gap = 0  # no page is missing from this one on. A gap does no harm behind a sliding window
        for index in range(pages_for(stop)):
            count, page = self.index.find(sequence.key(index, stop))
            if count < PAGE and sequence.salt is not None:
                count = 0
            pages.append(page)
            if count and self.first_visible_page(index * PAGE + count) >= after_gap:
                length = index * PAGE + count
            if count < PAGE:
                after_gap = index + 1
                if self.first_visible_page(stop) < after_gap:
                    break
        dropped = self.first_visible_page(length)
        return length, [NO_PAGE] * dropped + pages[dropped : pages_for(length)]

    def adopt(self, sequence: Sequence, pages: list[int]) -> None:
        table = sequence.tables[self.number] = PageTable(list(pages), pages.count(NO_PAGE))
        for page in table.held:
            self.ref_counts[page] += 1
            self.idle.pop(page, None)

    def index_pages(self, sequence: Sequence, first_page: int) -> None:
        """Put a sequence's pages in the prefix index, where later prompts can find them."""
        table, stop = sequence.tables[self.number], min(sequence.computed, sequence.edited)
        for index in range(max(first_page, table.dropped), pages_for(stop)):
            if self.index.length(page := table.pages[index]) < min(stop - index * PAGE, PAGE):
                self.evict(self.index.add(sequence.key(index, stop), page))

    # Giving pages up

    def slide(self, sequence: Sequence) -> None:
        """Drop the pages that lie behind the next token's sliding window."""
        table = sequence.tables[self.number]
        while table.dropped < self.first_visible_page(sequence.computed):
            self._unref(table.pages[table.dropped])
            table.pages[table.dropped] = NO_PAGE
            table.dropped += 1

    def cut(self, sequence: Sequence, length: int) -> None:
        """Keep the pages of the first `length` slots."""
        table = sequence.tables[self.number]
        for page in reversed(table.pages[max(pages_for(length), table.dropped) :]):  # evict the end first
            self._unref(page)
        del table.pages[pages_for(length) :]
        table.dropped = min(table.dropped, len(table.pages))

    # Single pages

    def _allocate(self) -> int:
        if not self.free:
            if len(self.ref_counts) == self.limit or len(self.idle) > self.max_idle:
                self.evict(next(iter(self.idle)))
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

    def evict(self, page: int | None) -> None:
        """Free a page if it is idle, and take it out of the prefix index."""
        if page is not None and page in self.idle:
            self.index.remove(page)
            del self.idle[page]
            self.free.append(page)
