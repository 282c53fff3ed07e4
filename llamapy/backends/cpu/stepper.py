"""Run a graph one node at a time, with the kernels of a real step but nothing fused or left out."""

from itertools import pairwise

import numpy as np

from ...graph.recording import Graph, Tensor
from ...kv_cache.pages import Batch, KVCache
from .adapting import in_kernel_steps
from .lowering import Program
from .step import StepMemory
from .team import ThreadTeam


class Stepper:
    def __init__(self, graph: Graph, batch: Batch, kv_cache: KVCache, threads: int) -> None:
        """The batch must be full, with its slots reserved and all its logits wanted."""
        self._step = StepMemory(batch, kv_cache, graph.nodes)
        self._step.fill()
        self._program = program = Program(in_kernel_steps(graph.nodes), self._step)
        ends = [program.ends[node.output] for node in graph.nodes]
        calls_by_node = [program.calls[start:stop] for start, stop in pairwise([0, *ends])]
        self._team = ThreadTeam(calls_by_node, threads, program.scratch_floats)

    def restart(self) -> None:
        """Take the batch's tokens anew, to run the graph again from its first node."""
        self._step.fill()

    def run(self, index: int) -> None:
        """Compute the node of that index, after all the nodes before it."""
        self._team.run(index)

    def read(self, tensor: Tensor) -> np.ndarray:
        """A copy, since a later tensor takes its memory as soon as its last reader has run."""
        return self._program.array(tensor)[:, : tensor.width].copy()
