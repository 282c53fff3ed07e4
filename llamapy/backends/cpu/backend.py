"""Replay a recorded graph on the CPU."""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np

from ...graph import Graph
from ...graph.nodes import Input, Node, Tensor
from ...kv_cache import Batch, KVCache
from ...kv_cache.cache import lone_batch
from ...sampling.draw import Draw
from ..fusing import count_readers, fuse_additions
from .adapting import in_kernel_steps
from .draws import DrawMemory
from .lowering import Program
from .step import StepMemory
from .team import ThreadTeam


@dataclass(eq=False)
class Cpu:
    threads: int
    name: str = "cpu"

    def supports(self, node: Node) -> bool:
        return True

    def optimized(self, nodes: list[Node], readers: Counter[Tensor]) -> list[Node]:
        return fuse_additions(in_kernel_steps(nodes), readers)

    def load(
        self, splits: list[list[Node]], batch: Batch, kv_cache: KVCache, result: Tensor | None = None
    ) -> CpuBackend:
        return CpuBackend(splits, result, batch, kv_cache, self.threads)


class CpuBackend:
    def __init__(
        self, splits: list[list[Node]], result: Tensor | None, batch: Batch, kv_cache: KVCache, threads: int
    ) -> None:
        nodes = [node for split in splits for node in split]
        self._step = StepMemory(batch, kv_cache, nodes)
        program = Program(nodes, self._step, threads)
        ends = [program.ends[split[-1].output] for split in splits]
        programs = [program.calls[start:stop] for start, stop in pairwise([0, *ends])]
        scratch, self._sampling, self._last = program.scratch_floats, len(programs), nodes[-1].output
        if result:
            self._last, self._draws = result, DrawMemory(program.array(result))
            programs.append([self._draws.call])
            scratch = max(scratch, self._draws.scratch_floats)
        self._team = ThreadTeam(programs, threads, scratch)
        self._views = cache(lambda x: program.array(x)[:, : x.width])
        self.kv_memories, self.fill, self.run_split = self._step.kv_memories, self._step.fill, self._team.run

    @classmethod
    def for_inputs(cls, graph: Graph, result: Tensor, threads: int = 1) -> CpuBackend:
        """To `run` a graph that starts from an `input`, and uses neither tokens nor a cache."""
        rows = next(len(node.values) for node in graph.nodes if isinstance(node, Input))
        steps = Cpu(threads).optimized(graph.nodes, count_readers(graph.nodes))
        return cls([steps], result, *lone_batch([0] * rows), threads)

    def run(self) -> np.ndarray:
        self.fill()
        self.run_split(0)
        return self.array(self._last)

    def array(self, tensor: Tensor) -> np.ndarray:
        return self._views(tensor)[: self._step.rows(tensor).item()]

    def sample(self, draws: list[Draw]) -> list[int]:
        self._draws.fill(draws)
        self._team.run(self._sampling)
        return self._draws.tokens()

    def close(self) -> None:
        self._team.close()
