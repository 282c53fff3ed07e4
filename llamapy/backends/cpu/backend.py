"""Replay a recorded graph on the CPU."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ...graph.recording import Graph, Node, Tensor
from ...kv_cache.pages import Batch, KVCache
from ..fusing import count_readers, fuse_additions
from .abi import Draw
from .adapting import in_kernel_steps
from .draws import DrawMemory
from .lowering import Program
from .step import StepMemory, blank_batch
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
        program = Program(nodes, self._step)
        ends = [program.ends[split[-1].output] for split in splits]
        programs = [program.calls[start:stop] for start, stop in pairwise([0, *ends])]
        scratch, self._sampling = program.scratch_floats, len(programs)
        if result:
            self._result = program.array(result)[:, : result.width]
            self._rows = (self._step.wanted_count if result.wanted_only else self._step.token_count).data
            self._draws = DrawMemory(program.array(result))
            programs.append([self._draws.call])
            scratch = max(scratch, self._draws.scratch_floats)
        self._team = ThreadTeam(programs, threads, scratch)
        self.pages, self.fill, self.run_split = self._step.pages, self._step.fill, self._team.run

    @classmethod
    def for_graph(
        cls, graph: Graph, result: Tensor, batch: Batch, kv_cache: KVCache, threads: int = 1
    ) -> CpuBackend:
        """The whole graph as one split, to `run` without a executor."""
        cpu = Cpu(threads)
        return cpu.load([cpu.optimized(graph.nodes, count_readers(graph.nodes))], batch, kv_cache, result)

    @classmethod
    def for_inputs(cls, graph: Graph, result: Tensor, threads: int = 1) -> CpuBackend:
        """For a graph that starts from an `input`, and uses neither tokens nor a cache."""
        return cls.for_graph(graph, result, *blank_batch(len(graph.nodes[0].inputs[0])), threads)

    def run(self) -> np.ndarray:
        self.fill()
        self.run_split(0)
        return self.result()

    def result(self) -> np.ndarray:
        return self._result[: self._rows[0]]

    def sample(self, draws: list[Draw]) -> list[int]:
        """A token from some rows of the result, which the caller may have changed."""
        self._draws.fill(draws)
        self._team.run(self._sampling)
        return self._draws.tokens()

    def close(self) -> None:
        self._team.close()
