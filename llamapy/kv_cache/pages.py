"""Which sequence has which pages, and which pages are kept for prompts that start alike."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import Error
from .batch import PAGE, UNLIMITED, Batch, Chunk, Sequence, pages_for
from .prefix_index import PrefixIndex

NO_PAGE = -1  # stands in a sequence's list for a page that a sliding window has left behind


@dataclass(frozen=True)
class CacheLayer:
    """What one layer keeps in every page."""

    index: int
    kv_heads: int
    head_size: int
    dtype: str  # "f32" or "f16"
    window: int | None = None  # a token sees only this many slots, its own included
    allows_bf16: bool = False  # the weights have no more precision than bf16, so attention may use that

    @property
    def name(self) -> str:
        return f"layers.{self.index}.kv_cache"


class KVCache:
    """A page is in use by some sequences, or idle (kept in case a new prompt starts alike), or free.

    Make changes inside `with cache:`. If Ctrl-C interrupts one halfway, the whole cache is emptied.
    """

    def __init__(self, layers: list[CacheLayer], limit: int = UNLIMITED, max_idle: int = UNLIMITED) -> None:
        if len({(layer.kv_heads, layer.head_size, layer.dtype) for layer in layers}) > 1:
            raise Error("layers whose key-value heads differ in number or size are not supported")
        self.layers, self.limit = layers, limit  # the limit counts pages
        self.max_idle = max_idle  # with more idle pages than this, evict one before taking new memory
        # All layers share a page, so it is kept for as long as any of them can see it.
        self.window = max(layer.window or UNLIMITED for layer in layers)
        self.ref_counts: list[int] = []  # how many sequences use each page. New pages are appended
        self.sequences: set[Sequence] = set()  # those that have pages
        self.reset()

    def reset(self) -> None:
        for sequence in self.sequences:
            sequence.pages, sequence.computed, sequence.dropped, sequence.digests = [], 0, 0, []
        self.sequences, self.ref_counts, self.index = set(), [0] * len(self.ref_counts), PrefixIndex()
        self.free = list(reversed(range(len(self.ref_counts))))
        self.idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self.copies: deque[tuple[int, int]] = deque()  # (from, to): pages that the back end has yet to copy

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and not issubclass(kind, Error):
            self.reset()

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
            writers.update(sequence.pages[start // PAGE : pages_for(stop)])
            new += max(pages_for(stop) - len(sequence.pages), 0)
        return new + sum(min(count, self.ref_counts[page] - 1) for page, count in writers.items())

    def reserve(self, sequence: Sequence, stop: int) -> int:
        """Get pages to write the slots up to `stop` in. Returns `stop`, or less if the pages run out."""
        self.sequences.add(sequence)
        pages, slot = sequence.pages, sequence.computed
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

    def next_chunk(self, sequence: Sequence, budget: int, first_wanted: int) -> Chunk | None:
        """Chunked prefill: reserve a sequence's next `budget` tokens, or fewer. None if no page is left."""
        self.slide(sequence)
        start = sequence.computed
        stop = self.reserve(sequence, min(start + budget, len(sequence.tokens)))
        return Chunk(sequence, start, stop, range(max(start, first_wanted), stop)) if stop > start else None

    def advance(self, sequence: Sequence, stop: int) -> None:
        """The slots up to `stop` now have their keys and values."""
        start, sequence.computed = sequence.computed, stop
        if stop % PAGE == 0 or stop > start + 1:  # indexing after every decoded token would be slow
            self._index_pages(sequence, start // PAGE)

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

    def adopt(self, sequence: Sequence, length: int, pages: list[int]) -> None:
        """Let a sequence that has no pages share these, which hold its first `length` tokens."""
        self.sequences.add(sequence)
        sequence.computed, sequence.pages, sequence.dropped = length, list(pages), pages.count(NO_PAGE)
        for page in pages[sequence.dropped :]:
            self.ref_counts[page] += 1
            self.idle.pop(page, None)

    # Giving pages up

    def slide(self, sequence: Sequence) -> None:
        """Drop the pages that lie behind the next token's sliding window."""
        while sequence.dropped < self.first_visible_page(sequence.computed):
            self._unref(sequence.pages[sequence.dropped])
            sequence.pages[sequence.dropped] = NO_PAGE
            sequence.dropped += 1

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Keep the first `length` slots, or none if the next token would see pages that were dropped."""
        self._index_pages(sequence, length // PAGE)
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
            self._evict(page)

    # Single pages

    def _index_pages(self, sequence: Sequence, first_page: int) -> None:
        """Put a sequence's pages in the prefix index, where later prompts can find them."""
        stop = min(sequence.computed, sequence.edited)
        for index in range(max(first_page, sequence.dropped), pages_for(stop)):
            if self.index.length(page := sequence.pages[index]) < min(stop - index * PAGE, PAGE):
                self._evict(self.index.add(sequence.key(index, stop), page))

    def _allocate(self) -> int:
        if not self.free:
            if len(self.ref_counts) == self.limit or len(self.idle) > self.max_idle:
                self._evict(next(iter(self.idle)))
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

    def _evict(self, page: int | None) -> None:
        """Free a page if it is idle, and take it out of the prefix index."""
        if page is not None and page in self.idle:
            self.index.remove(page)
            del self.idle[page]
            self.free.append(page)


def lone_batch(tokens: list[int], layers: list[CacheLayer] | None = None) -> tuple[Batch, KVCache]:
    """A batch of one whole sequence that wants all its logits, and a new cache with its pages reserved."""
    sequence, count = Sequence(list(tokens)), len(tokens)
    cache = KVCache(layers or [CacheLayer(0, 1, 2, "f32")])  # a graph without attention never touches it
    cache.reserve(sequence, count)
    return Batch(count, [Chunk(sequence, 0, count, range(count))]), cache
