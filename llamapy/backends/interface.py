"""What the executor asks of a device, and of the back end that runs one graph's share on it."""

from collections import Counter
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..graph.recording import Node, Tensor
from ..kv_cache.pages import Batch, KVCache
from .kv_memory import KVMemory


@dataclass(eq=False)
class Crossing:
    """Main memory through which a tensor goes from one device to another.

    The nodes `send(x, crossing)` and `receive(crossing)` write and read it. Every back end has these two.
    """

    rows: np.ndarray  # (capacity, padded width) float32, with zeros for padding


class Backend(Protocol):
    @property
    def pages(self) -> KVMemory:
        """Of the layers whose attention it computes."""

    def fill(self) -> None:
        """Take what the batch now holds. The caller has checked the tokens, and reserved their slots."""

    def run_split(self, index: int, /) -> None:
        """When this returns, all that the split sends has arrived in its crossings."""

    def close(self) -> None: ...


class Device(Protocol):
    name: str

    def supports(self, node: Node) -> bool: ...

    def optimized(self, nodes: list[Node], readers: Counter[Tensor]) -> list[Node]:
        """A split's nodes as steps for the kernels. `readers` counts over the whole graph."""

    def load(self, splits: list[list[Node]], batch: Batch, kv_cache: KVCache) -> Backend:
        """Give those steps their memory, and bring their weights over."""
