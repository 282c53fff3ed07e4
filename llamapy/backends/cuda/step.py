"""The batch, as the kernels see it."""

from itertools import product
from typing import Any

import numpy as np
from numba import cuda

from ...graph.nodes import Tensor
from ...kv_cache import Batch
from .kernels.operators import Step

FIRST_TABLE = 4096  # page numbers that there is room for at first


def rounded_up(count: int) -> int:
    """To a power of two, so that a few CUDA graphs serve all batches."""
    return count and 1 << (count - 1).bit_length()


class StepMemory:
    """One array holds it all, so that one copy brings it over."""

    def __init__(self, batch: Batch, groups: int, stream: Any) -> None:
        self._groups = range(groups)  # of the cache. Each has page numbers of its own
        self._batch, self._stream, self.capacity = batch, stream, rounded_up(batch.capacity)
        self.tokens = self.wanted = 0  # how many rows, without the idle ones
        self._allocate(FIRST_TABLE)

    def _allocate(self, table: int) -> None:
        lists = (4 + len(self._groups)) * self.capacity
        host = np.zeros(lists + table, np.int32)
        device = cuda.to_device(host, self._stream)
        rows = [device[start : start + self.capacity] for start in range(0, lists, self.capacity)]
        arrays = [Step._make([*rows[:4], tables, device[lists:]]) for tables in rows[4:]]
        self._host, self._device, self.arrays = host, device, arrays

    def rows(self, x: Tensor) -> int:
        return self.wanted if x.wanted_only else self.tokens

    def fill(self) -> None:
        """Copy the batch in. If that takes more room, `arrays` become new ones."""
        tables: list[list[int]] = [[] for _ in self._groups]
        pages: list[int] = []
        for group, (sequence, start, stop, _, _) in product(self._groups, self._batch.chunks):
            tables[group] += [len(pages)] * (stop - start)
            pages += sequence.tables[group].pages
        if len(pages) > len(self.arrays[0].pages):
            self._allocate(rounded_up(len(pages)))
        tokens, positions, slots, wanted = self._batch.rows()
        lists = (4 + len(tables)) * self.capacity
        rows, table = self._host[:lists].reshape(-1, self.capacity), self._host[lists:]
        rows[...], rows[2] = 0, -1
        for target, values in zip(
            (*rows, table), (tokens, positions, slots, wanted, *tables, pages), strict=True
        ):
            target[: len(values)] = values
        self._device.copy_to_device(self._host, self._stream)
        self.tokens, self.wanted = len(tokens), len(wanted)
