"""The batch, as the kernels see it."""

from array import array
from typing import NamedTuple

import numpy as np

from ...graph.nodes import Node, Tensor
from ...kv_cache import Batch, KVCache
from .abi import SEGMENT, SPAN, Step
from .kv_memory import CpuKVMemory
from .kv_quantized import QuantizedKVMemory

TOKENS, WANTED, SPANS, PIECES = range(4)  # the first of a step's counts


class Multiple(NamedTuple):
    """A count that is so many times another."""

    of: int
    factor: int


class StepMemory:
    def __init__(self, batch: Batch, kv_cache: KVCache, nodes: list[Node]) -> None:
        self._batch, self.capacity = batch, batch.capacity
        kind = QuantizedKVMemory if kv_cache.layers[0].quantized else CpuKVMemory
        self.kv_memories = [kind(group, nodes) for group in kv_cache.groups]
        repeats = {node.output.repeats for node in nodes} - {1}
        self._multiples = [Multiple(PIECES, group.layers[0].kv_heads) for group in kv_cache.groups]
        self._multiples += [Multiple(rows, factor) for factor in repeats for rows in (TOKENS, WANTED)]
        self._counts = np.zeros(4 + len(self._multiples), np.int64)
        lists = np.zeros((4, batch.capacity), np.int64)
        spans = np.zeros((len(kv_cache.groups), 3 * batch.capacity + 3), np.int64)
        self.arrays = [Step._make([*lists, own, self.count(PIECES)]) for own in spans]  # for each group
        # Memory views are quicker to fill than NumPy's arrays, which shows in the smallest models.
        self._views = [x.data.cast("B").cast("q") for x in (*lists, self._counts, *spans)]
        self._tables: list[array[int]] = []  # each chunk's page addresses, which the spans point to

    def count(self, which: int, factor: int = 1) -> np.ndarray:
        """(1,). Kernels read it at every step."""
        return self._counts[
            which if factor == 1 else 4 + self._multiples.index(Multiple(which, factor)), None
        ]

    def rows(self, x: Tensor) -> np.ndarray:
        return self.count(WANTED if x.wanted_only else TOKENS, x.repeats)

    def fill(self) -> None:
        """Copy the batch in."""
        tokens, positions, slots, wanted = self._batch.rows()
        self._tables.clear()
        spans = list(map(self._spans, self.kv_memories))

        # A few tokens would leave threads idle in attention, so then each segment is a job of its own.
        count, segments = len(tokens), max(slots) // SEGMENT + 1
        pieces = segments if count * segments <= self.capacity else 1

        counts = [count, len(wanted), len(spans[0]) // 3 - 1, pieces]
        for which, factor in self._multiples:
            counts.append(counts[which] * factor)
        for index, values in enumerate((tokens, positions, slots, wanted, counts, *spans)):
            self._views[index][: len(values)] = array("q", values)

    def _spans(self, memory: CpuKVMemory) -> list[int]:
        memory.grow()
        spans: list[int] = []
        first = 0
        for sequence, start, stop, _, _ in self._batch.chunks:
            last, table = first + stop - start, memory.addresses(sequence)
            self._tables.append(table)
            for row in range(first, last, SPAN):
                spans += row, min(row + SPAN, last), table.buffer_info()[0]
            first = last
        return spans + spans[-3:]
