"""The KV cache's pages in the GPU's memory. All are taken at load, so a run cannot end for want of one."""

from typing import Any

import numpy as np
from numba import cuda

from ...graph.nodes import Node
from ...kv_cache import PageGroup
from ..kv_memory import KVMemory, head_bytes


class CudaKVMemory(KVMemory):
    def __init__(self, group: PageGroup, nodes: list[Node], stream: Any) -> None:
        super().__init__(group, nodes)
        elements = sum(head_bytes(self._layer)) // self.dtype.itemsize
        shape = group.limit, len(self.layers), self._layer.kv_heads, elements
        self._stream = stream
        self.pool: Any = cuda.device_array(shape, self.dtype, stream=stream) if self.layers else None

    def copy(self, source: int, target: int) -> None:
        self.pool[target].copy_to_device(self.pool[source], self._stream)

    def page(self, number: int) -> np.ndarray:
        page = self.pool[number].copy_to_host(stream=self._stream)
        self._stream.synchronize()
        return page

    def _store(self, number: int, page: np.ndarray) -> None:
        self.pool[number].copy_to_device(page, self._stream)
        self._stream.synchronize()
