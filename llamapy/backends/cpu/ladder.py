"""One matrix product, computed by each rung from the naive loop to the production kernel."""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...graph import Graph
from ...kv_cache.cache import lone_batch
from ...quant.formats import BLOCK, Q4_0
from ...quant.tiles import Matrix, tile
from .abi import ACTIVATION_SCALE, PlainInt4, PlainInt8, activation_words
from .adapting import in_kernel_steps
from .lowering import Program
from .native import load_libraries
from .step import StepMemory
from .team import ThreadTeam


class Rung(NamedTuple):
    name: str
    kernel: str  # in `kernels/ladder.py`, but for the real `matmul`
    threaded: bool


RUNGS = (
    Rung("naive", "naive", False),
    Rung("unrolling", "unrolled", False),
    Rung("threads", "naive", True),
    Rung("SIMD", "simd", False),
    Rung("threads + unrolling", "unrolled", True),
    Rung("all together", "matmul", True),
)


class Ladder:
    """`x @ weight.T`, for (tokens, columns) float32 and q4_0 weights as files store them, in whole tiles.

    Rounding x to int8 is done once, here, so that the rungs differ only in the product.
    """

    def __init__(self, x: np.ndarray, stored: np.ndarray, threads: int) -> None:
        load_libraries("threads", "common", "matmul-q4_0", "ladder-scalar", "ladder-simd")  # side by side
        (tokens, columns), g = x.shape, Graph()
        self.operations = 2 * tokens * columns * len(stored)  # a multiply and an add for each weight
        result = g.matmul(g.input(x), Matrix(Q4_0, (len(stored), columns), tile(Q4_0, stored)))
        _, rounding, _ = nodes = in_kernel_steps(g.nodes)
        self._step = StepMemory(*lone_batch([0] * tokens), [])
        self._step.fill()
        program = Program(nodes, self._step)
        *preparation, production = program.calls
        ThreadTeam([preparation], 1, BLOCK).run(0)

        blocks, fields = columns // BLOCK, stored.view(Q4_0.row)
        rounded = program.array(rounding.output)[:, : rounding.output.width]
        rounded = rounded.reshape(tokens, blocks, activation_words(BLOCK))
        plain_x = PlainInt8(rounded[..., :ACTIVATION_SCALE].copy(), rounded[..., ACTIVATION_SCALE].copy())
        plain_weight = PlainInt4(fields["codes"].copy(), fields["scale"].view(np.float16).astype(np.float32))
        plain = production.arguments[0], plain_x, plain_weight, blocks
        calls = {
            "naive": replace(production, library="ladder-scalar", kernel="naive", arguments=plain),
            "unrolled": replace(production, library="ladder-scalar", kernel="unrolled", arguments=plain),
            "simd": replace(production, library="ladder-simd", kernel="simd"),
            "matmul": production,
        }
        self._teams = {
            rung: ThreadTeam([[calls[rung.kernel]]], threads if rung.threaded else 1, program.scratch_floats)
            for rung in RUNGS
        }
        self._out = program.array(result)

    def run(self, rung: Rung, min_seconds: float = 0) -> tuple[np.ndarray, float]:
        """The (tokens, rows) product, and its mean time over as many runs as fill `min_seconds`."""
        self._out[...] = np.nan  # so that no rung can pass off the one before's result
        start, runs, seconds = time.perf_counter(), 0, 0.0
        while not runs or seconds < min_seconds:
            self._teams[rung].run(0)
            runs, seconds = runs + 1, time.perf_counter() - start
        return self._out.copy(), seconds / runs


def random_problem(tokens: int, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Activations and stored weights for a `Ladder`."""
    rng = np.random.default_rng(0)
    stored = rng.integers(256, size=(rows, Q4_0.row_bytes(columns)), dtype=np.uint8)
    scales = stored.view(Q4_0.row)["scale"]
    scales[...] = rng.uniform(-0.01, 0.01, scales.shape).astype(np.float16).view(np.uint16)
    return rng.standard_normal((tokens, columns), np.float32), stored
