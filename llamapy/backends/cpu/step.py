"""The batch, as the kernels see it."""

from array import array

import numpy as np

from ...graph.recording import Node
from ...kv_cache.pages import Batch, CacheLayer, KVCache, Sequence
from .abi import SEGMENT, SPAN, Step
from .kv_memory import CpuKVMemory


def blank_batch(rows: int) -> tuple[Batch, KVCache]:
    """One that only says how many rows there are. Its cache never gets a page."""
    return Batch.of(Sequence([0] * rows)), KVCache([CacheLayer(0, 1, 2, "f32")])


class StepMemory:
    def __init__(self, batch: Batch, kv_cache: KVCache, nodes: list[Node]) -> None:
        self._batch, self.capacity, self.pages = batch, batch.capacity, CpuKVMemory(kv_cache, nodes)
        self._kv_heads = kv_cache.layers[0].kv_heads
        self._counts = np.zeros(5, np.int64)
        self.token_count, self.wanted_count, self.span_count, self.attention_parts, pieces = self._counts[
            :, None
        ]
        tokens, positions, slots, wanted = np.zeros((4, batch.capacity), np.int64)
        self.arrays = Step(
            tokens, positions, slots, wanted, np.zeros(3 * batch.capacity + 3, np.int64), pieces
        )
        # Quicker to fill than NumPy's arrays, which shows in the smallest models.
        self._views = [x.data.cast("B").cast("q") for x in (*self.arrays[:-1], self._counts)]
        self._tables: list[array[int]] = []  # each chunk's page addresses, which the spans point to

    def fill(self) -> None:
        """Copy the batch in."""
        self.pages.grow()
        tokens, positions, slots, wanted = self._batch.rows()
        spans: list[int] = []
        self._tables.clear()
        first = 0
        for sequence, start, stop, _, _ in self._batch.chunks:
            last, table = first + stop - start, self.pages.addresses(sequence.pages)
            self._tables.append(table)
            for row in range(first, last, SPAN):
                spans += row, min(row + SPAN, last), table.buffer_info()[0]
            first = last

        # A few tokens are too few jobs for a team, and leave room for a partial result for each segment.
        count, segments = len(tokens), max(slots) // SEGMENT + 1
        pieces = segments if count * segments <= self.capacity else 1

        counts = [count, len(wanted), len(spans) // 3, self._kv_heads * pieces, pieces]
        for index, values in enumerate((tokens, positions, slots, wanted, spans + spans[-3:], counts)):
            self._views[index][: len(values)] = array("q", values)
