"""Replay a recorded graph on the CPU."""

import numpy as np

from ...graph import Graph, Tensor
from ...kv_cache import Batch, KVCache
from .abi import Draw
from .adapting import optimized
from .draws import DrawMemory
from .lowering import Program
from .step import StepMemory, blank_batch
from .team import ThreadTeam

FORWARD, SAMPLE = 0, 1  # the team's programs


class CpuBackend:
    def __init__(self, graph: Graph, result: Tensor, batch: Batch, kv_cache: KVCache, threads: int) -> None:
        self._step = StepMemory(batch, kv_cache)
        self.pages = self._step.pages
        program = Program(optimized(graph.nodes), self._step)
        self._draws = DrawMemory(program.array(result))
        scratch = max(program.scratch_floats, self._draws.scratch_floats)
        self._team = ThreadTeam([program.calls, [self._draws.call]], threads, scratch)
        self._result = program.array(result)[:, : result.width]
        self._rows = self._step.wanted_count if result.wanted_only else self._step.token_count

    @classmethod
    def for_inputs(cls, graph: Graph, result: Tensor, threads: int = 1) -> "CpuBackend":
        """For a graph that starts from an `input`, and uses neither tokens nor a cache."""
        return cls(graph, result, *blank_batch(len(graph.nodes[0].inputs[0])), threads)

    def run(self) -> np.ndarray:
        """The result for what the batch now holds, valid until the next run.

        The caller has checked the tokens, and reserved their slots.
        """
        self._step.fill()
        self._team.run(FORWARD)
        return self._result[: self._rows[0]]

    def sample(self, draws: list[Draw]) -> list[int]:
        """A token from some rows of that result, which the caller may have changed."""
        self._draws.fill(draws)
        self._team.run(SAMPLE)
        return self._draws.tokens()

    def close(self) -> None:
        self._team.close()
