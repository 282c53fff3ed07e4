"""What the executor asks of a device, and of the back end that runs one graph's share on it."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ..graph.nodes import Node, Tensor
from ..kv_cache import Batch, KVCache
from ..sampling.draw import Draw
from .kv_memory import KVMemory


class Send(Node):
    """With `Receive`, this takes a tensor from one device to another. Every back end has both."""

    x: Tensor
    rows: np.ndarray  # (capacity, padded width) float32, in main memory


class Receive(Node):
    sender: Send


class Backend(Protocol):
    @property
    def kv_memories(self) -> Sequence[KVMemory]:
        """For each of the cache's groups, the layers whose attention it computes."""

    def fill(self) -> None:
        """Take what the batch now holds. The caller has checked the tokens, and reserved their slots."""

    def run_split(self, index: int, /) -> None:
        """When this returns, all that the split sends is in main memory."""

    def close(self) -> None: ...


class Device(Protocol):
    name: str

    def supports(self, node: Node) -> bool: ...

    def optimized(self, nodes: list[Node], readers: Counter[Tensor]) -> list[Node]:
        """A split's nodes as steps for the kernels. `readers` counts over the whole graph."""

    def load(self, splits: list[list[Node]], batch: Batch, kv_cache: KVCache) -> Backend:
        """Give those steps their memory, and bring their weights over."""


class HostBackend(Backend, Protocol):
    def array(self, tensor: Tensor, /) -> np.ndarray:
        """A tensor's values, until a later node takes its memory."""

    def sample(self, draws: list[Draw]) -> list[int]:
        """A token from some rows of the result, which the caller may have changed."""


class Host(Device, Protocol):
    """The CPU or the reference. It has every operation, and gets the result, to draw tokens from."""

    def load(
        self, splits: list[list[Node]], batch: Batch, kv_cache: KVCache, result: Tensor | None = None
    ) -> HostBackend: ...
