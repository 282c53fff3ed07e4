"""Run a graph whose nodes may be on several devices. With the CPU alone, it is one split."""

from contextlib import ExitStack, closing
from typing import cast

import numpy as np

from ..graph.recording import Graph, Tensor
from ..kv_cache.pages import Batch, KVCache
from .cpu.backend import Cpu
from .interface import Backend
from .kv_memory import SplitKVMemory
from .splitting import Placement


class Executor:
    def __init__(
        self, graph: Graph, result: Tensor, batch: Batch, kv_cache: KVCache, placement: Placement
    ) -> None:
        self.splits = placement.steps(graph.nodes, result, batch.capacity)
        shares = {device: [nodes for on, nodes in self.splits if on is device] for device, _ in self.splits}
        cpu = cast(Cpu, placement.devices[-1])
        with ExitStack() as stack:  # if one fails to load, the others give their memory back
            self._cpu = stack.enter_context(closing(cpu.load(shares.pop(cpu), batch, kv_cache, result)))
            backends: dict[object, Backend] = {cpu: self._cpu}
            for device, share in shares.items():
                backends[device] = stack.enter_context(closing(device.load(share, batch, kv_cache)))
            self.close = stack.pop_all().close
        self.pages, self.sample = (
            SplitKVMemory(kv_cache, [x.pages for x in backends.values()]),
            self._cpu.sample,
        )

        self._fills = [backend.fill for backend in backends.values()]
        order = [device for device, _ in self.splits]
        self._runs = [(backends[on].run_split, order[:index].count(on)) for index, on in enumerate(order)]

    def run(self) -> np.ndarray:
        """The result for what the batch now holds, valid until the next run.

        The caller has checked the tokens, and reserved their slots.
        """
        for fill in self._fills:
            fill()
        self.pages.update()
        for run_split, index in self._runs:
            run_split(index)
        return self._cpu.result()
