"""Run a graph: a whole step on the devices that its nodes are placed on, or one node at a time."""

from collections import Counter
from contextlib import ExitStack, closing
from itertools import pairwise

import numpy as np

from ..graph.nodes import Node, Tensor
from ..kv_cache import Batch, KVCache
from .fusing import count_readers
from .interface import Backend, Host
from .kv_memory import SplitKVMemory
from .splitting import Placement


class Executor:
    def __init__(self, nodes: list[Node], batch: Batch, kv_cache: KVCache, placement: Placement) -> None:
        self.splits, self._result = placement.steps(nodes, batch.capacity), nodes[-1].output
        shares = {device: [own for on, own in self.splits if on is device] for device, _ in self.splits}
        with ExitStack() as stack:  # if one fails to load, the others give their memory back
            host = placement.host.load(shares.pop(placement.host), batch, kv_cache, self._result)
            backends: dict[object, Backend] = {placement.host: stack.enter_context(closing(host))}
            for device, share in shares.items():
                backends[device] = stack.enter_context(closing(device.load(share, batch, kv_cache)))
            self.close = stack.pop_all().close
        by_group = zip(kv_cache.groups, *(backend.kv_memories for backend in backends.values()), strict=True)
        self.kv_memories = [SplitKVMemory(group, memories) for group, *memories in by_group]
        self.sample, self._array = host.sample, host.array

        self._fills = [backend.fill for backend in backends.values()]
        order = [device for device, _ in self.splits]
        self._runs = [(backends[on].run_split, order[:index].count(on)) for index, on in enumerate(order)]

    def run(self) -> np.ndarray:
        """The last node's output for what the batch now holds, valid until the next run.

        The caller has checked the tokens, and reserved their slots.
        """
        for fill in self._fills:
            fill()
        for memory in self.kv_memories:
            memory.update()
        for run_split, index in self._runs:
            run_split(index)
        return self._array(self._result)


class Stepper:
    """Uses the kernels of a real step, but fuses nothing and leaves nothing out."""

    def __init__(self, nodes: list[Node], batch: Batch, kv_cache: KVCache, host: Host) -> None:
        outputs = Counter(node.output for node in nodes)  # the caller reads each, so none can be fused away
        steps = host.optimized(nodes, count_readers(nodes) + outputs)
        ends = [index for index, step in enumerate(steps, 1) if step.output in outputs]
        self._backend = host.load([steps[a:b] for a, b in pairwise([0, *ends])], batch, kv_cache)

    def run(self, index: int) -> None:
        """Compute the node of that index, after all those before it. Node 0 takes the batch anew."""
        if index == 0:
            self._backend.fill()
        self._backend.run_split(index)

    def read(self, tensor: Tensor) -> np.ndarray:
        """A copy, since a later tensor takes its memory as soon as its last reader has run."""
        return self._backend.array(tensor).copy()
