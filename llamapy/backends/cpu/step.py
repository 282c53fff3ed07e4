"""The batch and the KV pages, as the kernels see them."""

from array import array

import numpy as np

from ...kv_cache import PAGE, Batch, CacheLayer, KVCache
from ...quant import aligned_zeros, padded
from .abi import SEGMENT, SPAN, Heads, Step

PAGES_PER_ALLOCATION = 8


def page_bytes(layers: list[CacheLayer]) -> int:
    """A page holds every layer's keys and values. The layers are alike."""
    layer = layers[0]
    return len(layers) * layer.kv_heads * _head_elements(layer) * {"f16": 2, "f32": 4}[layer.dtype]


def _head_elements(layer: CacheLayer) -> int:
    return PAGE * (layer.head_size + padded(layer.head_size))


class StepMemory:
    def __init__(self, batch: Batch, kv_cache: KVCache) -> None:
        self._batch, self._kv_cache, self.capacity = batch, kv_cache, batch.capacity
        self._counts = np.zeros(5, np.int64)
        self.token_count, self.wanted_count, self.span_count, self.attention_parts, pieces = self._counts[
            :, None
        ]
        tokens, positions, wanted = np.zeros((3, batch.capacity), np.int64)
        self.arrays = Step(tokens, positions, wanted, np.zeros(3 * batch.capacity, np.int64), pieces)
        self._allocations: list[np.ndarray] = []
        self._page_addresses: list[int] = []
        self._tables: dict[int, array[int]] = {}  # sequence -> its pages' addresses

    def heads(self, layer: CacheLayer, query_width: int) -> Heads:
        size, stride = layer.head_size, PAGES_PER_ALLOCATION * _head_elements(layer)
        group, offset = query_width // size // layer.kv_heads, layer.index * layer.kv_heads * stride
        window = layer.window or 2**31
        return Heads(layer.kv_heads, group, size, padded(size), size**-0.5, window, offset, stride)

    def fill(self) -> None:
        """Copy the batch in."""
        self._allocate_pages()
        tokens, positions, sequences, wants_logits = zip(*self._batch.entries, strict=True)
        address = self._page_addresses.__getitem__
        self._tables = {s: array("q", map(address, self._kv_cache.tables[s])) for s in set(sequences)}
        spans: list[int] = []
        first, count = 0, len(tokens)
        for last in range(1, count + 1):
            if last == count or last % SPAN == 0 or sequences[last] != sequences[first]:
                spans += first, last, self._tables[sequences[first]].buffer_info()[0]
                first = last
        wanted = [row for row in range(count) if wants_logits[row]]

        # A few tokens are too few jobs for a team, and leave room for a partial result for each segment.
        segments = max(positions) // SEGMENT + 1
        pieces = segments if count * segments <= self.capacity else 1

        self.arrays.tokens[:count] = tokens
        self.arrays.positions[:count] = positions
        self.arrays.wanted[: len(wanted)] = wanted
        self.arrays.spans[: len(spans)] = spans
        self._counts[:] = (
            count,
            len(wanted),
            len(spans) // 3,
            self._kv_cache.layers[0].kv_heads * pieces,
            pieces,
        )

    def _allocate_pages(self) -> None:
        """Laid out as (layer, KV head, page, keys and values), so that attention reads long runs."""
        layers = self._kv_cache.layers
        while len(self._page_addresses) < self._kv_cache.page_count:
            memory = aligned_zeros(PAGES_PER_ALLOCATION * page_bytes(layers))
            self._allocations.append(memory)
            first_head = memory.reshape(len(layers), layers[0].kv_heads, PAGES_PER_ALLOCATION, -1)[0, 0]
            self._page_addresses += [page.ctypes.data for page in first_head]
