"""The KV cache's pages in the CPU's memory, which is taken as they are used."""

import mmap
from array import array
from functools import cache

import numpy as np

from ...graph.nodes import Node
from ...kv_cache import NO_PAGE, CacheLayer, PageGroup, Sequence
from ...quant.formats import padded
from ..kv_memory import KVMemory, head_bytes, page_bytes
from .abi import MAX_CACHED, Heads
from .target import current_target


def in_whole_slabs(pages: int) -> int:
    return pages - pages % _pages_per_slab(pages)


def _pages_per_slab(limit: int) -> int:
    """Pages are allocated in slabs, so that attention reads long runs. A small cache gets small slabs."""
    return min(max(limit // 32, 1), 8)


def _recoded(halves: np.ndarray, precision: str) -> np.ndarray:
    """From bf16 to f16, or back. NumPy is told f16 for both, and only moves the bits."""
    return _table(precision).take(halves.view(np.uint16)).view(np.float16)


@cache
def _table(precision: str) -> np.ndarray:
    """The result for each 16-bit number. Looking it up is several times faster than converting."""
    from ml_dtypes import bfloat16  # slow to import

    source, target = (np.float16, bfloat16) if precision == "bf16" else (bfloat16, np.float16)
    with np.errstate(invalid="ignore"):
        numbers = np.arange(2**16, dtype=np.uint16).view(source).astype(np.float32)
        return numbers.clip(-MAX_CACHED["bf16"], MAX_CACHED["bf16"]).astype(target).view(np.uint16)


class CpuKVMemory(KVMemory):
    """Pages lie in slabs: (layer, KV head, page, keys and values)."""

    def __init__(self, group: PageGroup, nodes: list[Node]) -> None:
        super().__init__(group, nodes)
        self._together = _pages_per_slab(group.limit)
        self._pages: list[np.ndarray] = []  # each (layer, KV head, keys and values)
        self._addresses = {NO_PAGE: 0}
        self.precision = self._layer.dtype
        if self._layer.quantized:
            self.precision = "q8_0"
        elif self._layer.allows_bf16 and current_target().multiplies_bf16:
            self.precision, self._pair = "bf16", 2

    def heads(self, layer: CacheLayer, query_width: int) -> Heads:
        size, (keys, values) = layer.head_size, head_bytes(layer)
        stride = self._together * (keys + values)
        group, window = query_width // size // layer.kv_heads, layer.window or 2**31
        offset = self.layers.index(layer) * layer.kv_heads * stride
        return Heads(layer.kv_heads, group, size, padded(size), size**-0.5, window, offset, stride, keys)

    def addresses(self, sequence: Sequence) -> array[int]:
        pages = sequence.tables[self.group.number].pages
        return array("q", map(self._addresses.__getitem__, pages) if self.layers else ())

    def grow(self) -> None:
        """Get memory for the pages that the cache has added. It is safe to repeat after Ctrl-C."""
        while self.layers and len(self._pages) < len(self.group.ref_counts):
            # Not NumPy's zeros, which ask for huge pages. A virtual machine may be slow to provide those,
            # which took a sixth of the time to read a prompt, and attention gains only 1% from them.
            zeros = mmap.mmap(-1, self._together * page_bytes(self.layers), access=mmap.ACCESS_COPY)
            shape = len(self.layers), self._layer.kv_heads, self._together, -1
            pages = list(np.moveaxis(np.frombuffer(zeros, self.dtype).reshape(shape), 2, 0))
            self._addresses.update(enumerate((page.ctypes.data for page in pages), len(self._pages)))
            self._pages += pages

    def page(self, number: int) -> np.ndarray:
        self.grow()
        return self._pages[number]

    def _decoded(self, stored: np.ndarray) -> np.ndarray:
        return _recoded(stored, "f16") if self.precision == "bf16" else stored

    def _encoded(self, given: np.ndarray) -> np.ndarray:
        return _recoded(given, "bf16") if self.precision == "bf16" else given
