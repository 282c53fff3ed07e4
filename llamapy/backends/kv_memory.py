"""The memory behind the KV cache's page numbers. Each device keeps the layers whose attention it computes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..graph.nodes import Attends, Node
from ..kv_cache import PAGE, CacheLayer, PageGroup, Sequence, pages_for
from ..quant.formats import Q8_0, padded

_DTYPES: dict[str, np.dtype] = {"f16": np.dtype("<f2"), "f32": np.dtype("<f4")}


def head_bytes(layer: CacheLayer) -> tuple[int, int]:
    """In a page, a KV head has keys (size, PAGE), then values (PAGE, padded size). The bytes of each."""
    size, itemsize = padded(layer.head_size), _DTYPES[layer.dtype].itemsize
    if layer.quantized:  # a byte for each number, and scales of two
        return PAGE * Q8_0.row_bytes(size), PAGE * (size + 2)
    return PAGE * layer.head_size * itemsize, PAGE * size * itemsize


def page_bytes(layers: list[CacheLayer]) -> int:
    return sum(layer.kv_heads * sum(head_bytes(layer)) for layer in layers)


class KVMemory(ABC):
    """One device's share of every page of a group."""

    _pair = 1  # 2 if numbers are interleaved in pairs, as bf16 multiplication wants them

    def __init__(self, group: PageGroup, nodes: list[Node]) -> None:
        used = {node.cache for node in nodes if isinstance(node, Attends)}
        self.layers = [layer for layer in group.layers if layer in used]
        self.group, self._layer = group, group.layers[0]  # all have heads of one shape
        self.dtype = _DTYPES[self._layer.dtype]

    @abstractmethod
    def page(self, number: int) -> np.ndarray:
        """In main memory: (layer, KV head, keys and values)."""

    def _store(self, number: int, page: np.ndarray) -> None:  # noqa: B027
        """Only a device with memory of its own must copy a changed page back."""

    def copy(self, source: int, target: int) -> None:
        self.page(target)[...] = self.page(source)

    def _decoded(self, stored: np.ndarray) -> np.ndarray:
        return stored

    def _encoded(self, given: np.ndarray) -> np.ndarray:
        return given

    def read(self, number: int, place: int, slots: np.ndarray) -> None:
        """Fill in its layers of `slots`, from that place in a page on."""
        for stored, places, given, layers in self._beside(self.page(number), place, slots):
            given[:, layers] = self._decoded(stored[places])

    def write(self, number: int, place: int, slots: np.ndarray) -> None:
        page = self.page(number)
        for stored, places, given, layers in self._beside(page, place, slots):
            stored[places] = self._encoded(given[:, layers])
        self._store(number, page)

    def _own_layers(self) -> slice | list[int]:
        """Among those of the group."""
        every = self.group.layers
        return slice(None) if len(self.layers) == len(every) else list(map(every.index, self.layers))

    def _beside(
        self, page: np.ndarray, place: int, slots: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Any, np.ndarray, Any]]:
        """Matches a page's layout with that of `slots`, first for the keys and then for the values.

        It yields a view of each, with an index for it, so that `a[index_a]` has the shape of `b[:, index_b]`.
        """
        (count, all_layers, _, kv_heads, size), pair, here = slots.shape, self._pair, len(self.layers)
        places, layers = place + np.arange(count), self._own_layers()
        keys = page[..., : size * PAGE].reshape(here, kv_heads, -1, PAGE, pair).transpose(3, 0, 1, 2, 4)
        yield keys, places, slots[:, :, 0].reshape(count, all_layers, kv_heads, -1, pair), layers
        values = page[..., size * PAGE :].reshape(here, kv_heads, PAGE // pair, -1, pair)
        yield values.transpose(2, 4, 0, 1, 3)[..., :size], divmod(places, pair), slots[:, :, 1], layers


def holder[Memory: KVMemory](memories: list[Memory], layer: CacheLayer) -> Memory:
    """Which of a device's memories, one for each group, has that layer."""
    return next(memory for memory in memories if layer in memory.layers)


class SplitKVMemory:
    """Every device's share of a group together, to read and write whole slots."""

    def __init__(self, group: PageGroup, shares: Iterable[KVMemory]) -> None:
        self._group, self._shares, layer = group, [share for share in shares if share.layers], group.layers[0]
        self.dtype = _DTYPES[layer.dtype]
        self.slot_shape = len(group.layers), 2, layer.kv_heads, layer.head_size  # keys come first
        self.slot_bytes = math.prod(self.slot_shape) * self.dtype.itemsize

    def update(self) -> None:
        """Make the copies that the bookkeeping asks for. Each may be repeated, should Ctrl-C interrupt it."""
        copies = self._group.copies
        while copies:
            for share in self._shares:
                share.copy(*copies[0])
            copies.popleft()

    def read(self, sequence: Sequence, start: int, stop: int) -> np.ndarray:
        """(slots, *slot_shape)"""
        slots = np.empty((stop - start, *self.slot_shape), self.dtype)
        for share, *part in self._parts(sequence, start, slots):
            share.read(*part)
        return slots

    def write(self, sequence: Sequence, start: int, slots: np.ndarray) -> None:
        for share, *part in self._parts(sequence, start, slots):
            share.write(*part)

    def _parts(self, sequence: Sequence, start: int, slots: np.ndarray) -> Iterator[tuple[Any, ...]]:
        """A share, a page, the first place in it, and the view of `slots` that goes there."""
        self.update()
        pages = sequence.tables[self._group.number].pages
        for index in range(start // PAGE, pages_for(start + len(slots))):
            first = index * PAGE
            part = slots[max(first - start, 0) : first + PAGE - start]
            yield from ((share, pages[index], max(start - first, 0), part) for share in self._shares)
