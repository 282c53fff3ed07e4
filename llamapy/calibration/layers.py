"""Going through the graph with two models: the source, and the one whose matrices get rounded on the way.

Each matrix is fitted to turn the inputs that it really gets, from the rounded layers before it, into
the outputs that the source has there.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..formats.checkpoint import StoredTensor, Tensors
from ..graph.nodes import Add, Matmul, Node, Tensor
from ..progress import Progress
from ..quant.formats import Q4_0
from .balancing import balance
from .rounding import round_to_q4_0
from .statistics import Statistics
from .sweep import Outline, Sweep, Values

FIRST_TOKEN = 30  # the weight of errors at a text's first token, which all later tokens attend to
TEXTS_AT_ONCE = 4  # enough rows for a fast product


class Stage(NamedTuple):
    """Matmuls that follow each other and read one input. They are rounded as one tall matrix."""

    start: int  # among the graph's nodes
    matmuls: list[Matmul]
    residual: Tensor | None  # that their output is added to

    @property
    def input(self) -> Tensor:
        return self.matmuls[0].x


def stages(nodes: list[Node]) -> Iterator[Stage]:
    """Every matmul of the layers is in a stage."""
    start = 0
    for _, group in groupby(nodes, type):
        run = list(group)
        if matmuls := [node for node in run if isinstance(node, Matmul) and node.layer is not None]:
            following = nodes[start + len(run)]
            yield Stage(start, matmuls, following.a if isinstance(following, Add) else None)
        start += len(run)


def calibrate_layers(
    outline: Outline,
    source: Tensors,
    rounded: Tensors,
    texts: list[list[int]],
    threads: int,
    progress: Progress,
) -> None:
    """Replace the layers' q4_0 matrices in `rounded`, and the tensors that balancing changes."""
    exact, actual = Sweep(outline, source, texts, threads), Sweep(outline, rounded, texts, threads)
    todo = list(stages(outline.nodes))
    for done, stage in enumerate(todo):
        progress("calibrating", done, len(todo))
        exact.run_to(stage.start + 1 if stage.residual else stage.start)
        actual.run_to(stage.start)
        names = [node.weight.name for node in stage.matmuls]
        if any(rounded[name].format is not Q4_0 for name in names):  # the file format cannot hold that
            continue
        weights = np.concatenate([source[name].array() for name in names])
        weights, covariance = _fit(stage, weights, exact.values, actual.values)
        factors = balance(outline.config, rounded, names[0], weights, covariance.diagonal())
        for values in actual.values:  # balancing has divided the weights that make these inputs
            values[stage.input] /= factors
        weights *= factors
        covariance /= np.outer(factors, factors)

        rows = round_to_q4_0(weights, covariance)
        for name in names:
            own, rows = np.split(rows, source[name].shape[:1])
            rounded[name] = StoredTensor.in_memory(own, source[name].shape, Q4_0)
    progress("calibrating", len(todo), len(todo))


def _fit(
    stage: Stage, weights: np.ndarray, exact: list[Values], actual: list[Values]
) -> tuple[np.ndarray, np.ndarray]:
    """The weights to round, and the covariance of their inputs."""
    statistics = Statistics(len(weights) if stage.residual else stage.input.width, stage.input.width)
    for start in range(0, len(exact), TEXTS_AT_ONCE):
        texts = slice(start, start + TEXTS_AT_ONCE)
        given = _stack(actual[texts], stage.input)
        emphasis = np.ones((*given.shape[:2], 1), np.float32)
        emphasis[:, 0] = FIRST_TOKEN**0.5
        if stage.residual:
            # Aim for the source's sum of output and residual. A large sum's errors count less after the norm.
            wanted = _stack(exact[texts], stage.matmuls[0].output) + _stack(exact[texts], stage.residual)
            emphasis /= np.linalg.norm(wanted, axis=2, keepdims=True) + 1e-6
            wanted -= _stack(actual[texts], stage.residual)
        else:  # aim for the source's input, which is narrower than its output and determines it
            wanted = _stack(exact[texts], stage.input)
        given *= emphasis
        wanted *= emphasis
        statistics.add(given.reshape(-1, given.shape[2]), wanted.reshape(-1, wanted.shape[2]))
    if stage.residual:
        return statistics.corrected(weights), statistics.covariance()
    identity = np.eye(stage.input.width, dtype=np.float32)
    return weights @ statistics.corrected(identity), statistics.covariance()


def _stack(texts: list[Values], tensor: Tensor) -> np.ndarray:
    """(texts, tokens, width)"""
    return np.stack([values[tensor] for values in texts])
