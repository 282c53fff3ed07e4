"""The batch, as the kernels see it."""

from array import array

import numpy as np

from ...graph.nodes import Node, Tensor
from ...kv_cache import Batch, KVCache
from .abi import SEGMENT, SPAN, Step
from .kv_memory import CpuKVMemory


class StepMemory:
    def __init__(self, batch: Batch, kv_cache: KVCache, nodes: list[Node]) -> None:
        self._batch, self.capacity, self.kv_memory = batch, batch.capacity, CpuKVMemory(kv_cache, nodes)
        self._kv_heads = kv_cache.layers[0].kv_heads
        self._counts = np.zeros(5, np.int64)
        self._token_count, self._wanted_count, self.span_count, self.attention_parts = self._counts[:4, None]
        tokens, positions, slots, wanted = np.zeros((4, batch.capacity), np.int64)
        spans = np.zeros(3 * batch.capacity + 3, np.int64)
        self.arrays = Step(tokens, positions, slots, wanted, spans, pieces=self._counts[4:])
        # Memory views are quicker to fill than NumPy's arrays, which shows in the smallest models.
        self._views = [x.data.cast("B").cast("q") for x in (*self.arrays[:-1], self._counts)]
        self._tables: list[array[int]] = []  # each chunk's page addresses, which the spans point to

    def rows(self, x: Tensor) -> np.ndarray:
        """(1,): how many rows x has. Kernels read this at every step."""
        return self._wanted_count if x.wanted_only else self._token_count

    def fill(self) -> None:
        """Copy the batch in."""
        self.kv_memory.grow()
        tokens, positions, slots, wanted = self._batch.rows()
        spans: list[int] = []
        self._tables.clear()
        first = 0
        for sequence, start, stop, _, _ in self._batch.chunks:
            last, table = first + stop - start, self.kv_memory.addresses(sequence.pages)
            self._tables.append(table)
            for row in range(first, last, SPAN):
                spans += row, min(row + SPAN, last), table.buffer_info()[0]
            first = last

        # A few tokens would leave threads idle in attention, so then each segment is a job of its own.
        count, segments = len(tokens), max(slots) // SEGMENT + 1
        pieces = segments if count * segments <= self.capacity else 1

        counts = [count, len(wanted), len(spans) // 3, self._kv_heads * pieces, pieces]
        for index, values in enumerate((tokens, positions, slots, wanted, spans + spans[-3:], counts)):
            self._views[index][: len(values)] = array("q", values)
