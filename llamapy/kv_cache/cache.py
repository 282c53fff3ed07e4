"""The KV cache of a whole model: it keeps a sequence's pages in step across the groups of layers."""

from itertools import count

from ..errors import Error
from .batch import PAGE, UNLIMITED, Batch, Chunk, Sequence
from .group import CacheLayer, PageGroup


def grouped(layers: list[CacheLayer]) -> list[list[CacheLayer]]:
    """Layers of one kind share their pages. Those that see furthest come first."""
    groups: dict[tuple[int | None, int, int], list[CacheLayer]] = {}
    for layer in sorted(layers, key=lambda layer: -(layer.window or UNLIMITED)):
        groups.setdefault((layer.window, layer.kv_heads, layer.head_size), []).append(layer)
    return list(groups.values())


class KVCache:
    """LLaMA has one group. Sliding layers beside full ones make a second, which holds only the window.

    Make changes inside `with cache:`. If Ctrl-C interrupts one halfway, the whole cache is emptied.
    """

    def __init__(
        self, layers: list[CacheLayer], limits: list[int] | None = None, max_idle: int = UNLIMITED
    ) -> None:
        """`limits` counts the pages that each group may have."""
        self.layers, groups = layers, grouped(layers)
        limits = limits or [UNLIMITED] * len(groups)
        self.groups = [PageGroup(*group, max_idle) for group in zip(count(), groups, limits)]
        self.sequences: set[Sequence] = set()  # those that have pages

    def reset(self) -> None:
        for sequence in self.sequences:
            sequence.tables.clear()
            sequence.computed, sequence.digests = 0, []
        self.sequences = set()
        for group in self.groups:
            group.reset()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and not issubclass(kind, Error):
            self.reset()

    @property
    def longest(self) -> int:
        """The most tokens that one sequence can have."""
        return min(group.longest for group in self.groups)

    @property
    def copies(self) -> list[tuple[int, int]]:
        """(from, to): pages that the back end has yet to copy."""
        return [copy for group in self.groups for copy in group.copies]

    # Writing

    def tightest(self, chunks: list[Chunk]) -> tuple[int, int]:
        """The pages that these chunks would take, and those available, in the group with least room."""
        counts = [(group.pages_needed(chunks), group.available) for group in self.groups]
        return max(counts, key=lambda pair: pair[0] - pair[1])

    def reserve(self, sequence: Sequence, stop: int) -> int:
        """Get pages to write the slots up to `stop` in. Returns `stop`, or less if the pages run out."""
        self.sequences.add(sequence)
        for group in self.groups:
            stop = group.reserve(sequence, sequence.computed, stop)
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
            for group in self.groups:
                group.index_pages(sequence, start // PAGE)

    # Prefix reuse

    def match(self, sequence: Sequence, stop: int) -> tuple[int, *tuple[list[int], ...]]:
        """How many of a sequence's first `stop` tokens are in the cache already, then each group's pages."""
        while True:  # a shorter prefix has another window, so ask again until all groups agree
            lengths, pages = zip(*(group.match(sequence, stop) for group in self.groups), strict=True)
            if (stop := min(lengths)) == max(lengths):
                return stop, *pages

    def adopt(self, sequence: Sequence, length: int, *pages: list[int]) -> None:
        """Let a sequence that has no pages share these, which hold its first `length` tokens."""
        self.sequences.add(sequence)
        sequence.computed = length
        for group, own in zip(self.groups, pages, strict=True):
            group.adopt(sequence, own)

    # Giving pages up

    def slide(self, sequence: Sequence) -> None:
        """Drop the pages that lie behind the next token's sliding window."""
        for group in self.groups:
            group.slide(sequence)

    def can_resume_at(self, sequence: Sequence, slot: int) -> bool:
        """Not if a token there would see pages that were dropped."""
        return all(x.first_visible_page(slot) >= sequence.tables[x.number].dropped for x in self.groups)

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Keep the first `length` slots, or none if the sequence could not go on from there."""
        kept = length if self.can_resume_at(sequence, length) else 0
        for group in self.groups:
            group.index_pages(sequence, length // PAGE)
            group.cut(sequence, kept)
        del sequence.digests[kept // PAGE + 1 :]
        sequence.computed = min(sequence.computed, kept)
        if not sequence.pages:
            self.sequences.discard(sequence)

    def release(self, sequence: Sequence, reusable: bool = True) -> None:
        held = [(group, page) for group in self.groups for page in sequence.tables[group.number].held]
        self.rewind(sequence, 0)
        for group, page in () if reusable else held:
            group.evict(page)


def lone_batch(tokens: list[int], layers: list[CacheLayer] | None = None) -> tuple[Batch, KVCache]:
    """A batch of one whole sequence that wants all its logits, and a new cache with its pages reserved."""
    sequence, count = Sequence(list(tokens)), len(tokens)
    cache = KVCache(layers or [CacheLayer(0, 1, 2, "f32")])  # a graph without attention never touches it
    cache.reserve(sequence, count)
    return Batch(count, [Chunk(sequence, 0, count, range(count))]), cache
