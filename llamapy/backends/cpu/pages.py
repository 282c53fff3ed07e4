"""The memory behind the KV cache's page numbers."""

import mmap
from array import array
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from ...kv_cache import NO_PAGE, PAGE, CacheLayer, KVCache, pages_for
from ...quant import padded
from .abi import LARGEST_CACHED, Heads
from .target import current_target

_DTYPES: dict[str, np.dtype] = {"f16": np.dtype("<f2"), "f32": np.dtype("<f4")}


def page_bytes(layers: list[CacheLayer]) -> int:
    """A page holds every layer's keys and values. The layers are alike."""
    layer = layers[0]
    return len(layers) * layer.kv_heads * _head_elements(layer) * _DTYPES[layer.dtype].itemsize


def in_whole_groups(pages: int) -> int:
    return pages - pages % _pages_per_group(pages)


def _pages_per_group(limit: int) -> int:
    """Several, so that attention reads long runs, but not where rounding to that would waste much."""
    return min(max(limit // 32, 1), 8)


def _head_elements(layer: CacheLayer) -> int:
    return PAGE * (layer.head_size + padded(layer.head_size))


def _recoded(halves: np.ndarray, precision: str) -> np.ndarray:
    """From bf16 to f16, or back. NumPy is told f16 for both, and only moves the bits."""
    return _table(precision).take(halves.view(np.uint16)).view(np.float16)


@cache
def _table(precision: str) -> np.ndarray:
    """Looking all 65,536 numbers up is several times faster than converting a session's millions."""
    from ml_dtypes import bfloat16  # slow to import

    source, target = (np.float16, bfloat16) if precision == "bf16" else (bfloat16, np.float16)
    with np.errstate(invalid="ignore"):
        numbers = np.arange(2**16, dtype=np.uint16).view(source).astype(np.float32)
        return numbers.clip(-LARGEST_CACHED["bf16"], LARGEST_CACHED["bf16"]).astype(target).view(np.uint16)


class PageMemory:
    """Pages lie in groups: (layer, KV head, page, keys and values)."""

    def __init__(self, cache: KVCache) -> None:
        self._cache, self._layer = cache, cache.layers[0]
        self._together = _pages_per_group(cache.limit)
        self._pages: list[np.ndarray] = []  # each (layer, KV head, keys and values)
        self._addresses = {NO_PAGE: 0}
        self.dtype = _DTYPES[self._layer.dtype]  # of `read` and `write`
        in_bf16 = self._layer.coarse and current_target().multiplies_bf16
        self.precision, self._pair = ("bf16", 2) if in_bf16 else (self._layer.dtype, 1)
        self.slot_shape = len(cache.layers), 2, self._layer.kv_heads, self._layer.head_size  # keys come first

    def heads(self, layer: CacheLayer, query_width: int) -> Heads:
        size, stride = layer.head_size, self._together * _head_elements(layer) // self._pair
        group, offset = query_width // size // layer.kv_heads, layer.index * layer.kv_heads * stride
        window = layer.window or 2**31
        return Heads(layer.kv_heads, group, size, padded(size), size**-0.5, window, offset, stride)

    def addresses(self, pages: list[int]) -> "array[int]":
        return array("q", map(self._addresses.__getitem__, pages))

    def update(self) -> None:
        """Catch up with the bookkeeping. Each action may be repeated, should Ctrl-C come between two."""
        cache = self._cache
        while len(self._pages) < len(cache.holders):
            # Not NumPy's zeros, which ask for huge pages. A virtual machine may be slow to provide those,
            # which took a sixth of the time to read a prompt, and attention gains only 1% from them.
            zeros = mmap.mmap(-1, self._together * page_bytes(cache.layers), access=mmap.ACCESS_COPY)
            shape = len(cache.layers), self._layer.kv_heads, self._together, -1
            pages = list(np.moveaxis(np.frombuffer(zeros, self.dtype).reshape(shape), 2, 0))
            self._addresses |= {
                number: page.ctypes.data for number, page in enumerate(pages, len(self._pages))
            }
            self._pages += pages
        while cache.copies:
            source, target = cache.copies[0]
            self._pages[target][...] = self._pages[source]
            cache.copies.popleft()

    def read(self, pages: list[int], start: int, stop: int) -> np.ndarray:
        """(slots, *slot_shape)"""
        slots = np.empty((stop - start, *self.slot_shape), self.dtype)
        for stored, places, given in self._beside(pages, start, slots):
            given[...] = _recoded(stored[places], "f16") if self.precision == "bf16" else stored[places]
        return slots

    def write(self, pages: list[int], start: int, slots: np.ndarray) -> None:
        for stored, places, given in self._beside(pages, start, slots):
            stored[places] = _recoded(given, "bf16") if self.precision == "bf16" else given

    def _beside(
        self, pages: list[int], start: int, slots: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Any, np.ndarray]]:
        """A view of a page's keys, or values; an index into it; and a view of the same numbers in `slots`."""
        self.update()
        (layers, _, kv_heads, size), pair = self.slot_shape, self._pair
        for index in range(start // PAGE, pages_for(start + len(slots))):
            page, first = self._pages[pages[index]], index * PAGE
            given = slots[max(first - start, 0) : first + PAGE - start]
            places = max(start - first, 0) + np.arange(len(given))
            keys = page[..., : size * PAGE].reshape(layers, kv_heads, -1, PAGE, pair).transpose(3, 0, 1, 2, 4)
            yield keys, places, given[:, :, 0].reshape(len(given), layers, kv_heads, -1, pair)
            values = page[..., size * PAGE :].reshape(layers, kv_heads, PAGE // pair, -1, pair)
            yield values.transpose(2, 4, 0, 1, 3)[..., :size], divmod(places, pair), given[:, :, 1]
