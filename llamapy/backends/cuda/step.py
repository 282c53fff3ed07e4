"""The batch, as the kernels see it."""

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

    def __init__(self, batch: Batch, stream: Any) -> None:
        self._batch, self._stream, self.capacity = batch, stream, rounded_up(batch.capacity)
        self.tokens = self.wanted = 0  # how many rows, without the idle ones
        self._allocate(FIRST_TABLE)

    def _allocate(self, table: int) -> None:
        rows = self.capacity
        host = np.zeros(5 * rows + table, np.int32)
        device = cuda.to_device(host, self._stream)
        arrays = Step._make([*(device[i * rows : (i + 1) * rows] for i in range(5)), device[5 * rows :]])
        self._host, self._device, self.arrays = host, device, arrays

    def rows(self, x: Tensor) -> int:
        return self.wanted if x.wanted_only else self.tokens

    def fill(self) -> None:
        """Copy the batch in. If that takes more room, `arrays` become new ones."""
        tables: list[int] = []
        pages: list[int] = []
        for sequence, start, stop, _, _ in self._batch.chunks:
            tables += [len(pages)] * (stop - start)
            pages += sequence.pages
        if len(pages) > len(self.arrays.pages):
            self._allocate(rounded_up(len(pages)))
        tokens, positions, slots, wanted = self._batch.rows()
        rows, table = self._host[: 5 * self.capacity].reshape(5, -1), self._host[5 * self.capacity :]
        rows[...], rows[2] = 0, -1
        for target, values in zip(
            (*rows, table), (tokens, positions, slots, wanted, tables, pages), strict=True
        ):
            target[: len(values)] = values
        self._device.copy_to_device(self._host, self._stream)
        self.tokens, self.wanted = len(tokens), len(wanted)
