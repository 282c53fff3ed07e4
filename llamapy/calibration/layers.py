"""Going through the graph with two models: the source, and the one whose matrices get rounded on the way.

Each matrix is fitted to turn the inputs that it really gets, from the rounded layers before it, into
the outputs that the source has there.
"""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from ..formats.checkpoint import Tensors
from ..graph.nodes import Experts, Matmul
from ..progress import Progress
from ..quant.formats import Format
from ..quant.scales import SEARCHES
from ..quant.tiles import Matrix, NamedArray
from .balancing import balance
from .experts import round_experts
from .parallel import in_parallel
from .rounding import FeedbackRounder
from .spill import Spill
from .stages import Stage, stacked, stages
from .statistics import Statistics
from .sweep import Sweep, Values

TEXTS_AT_ONCE = 24  # enough rows for a fast product
ROWS_AT_ONCE = 512


def calibrate_layers(source: Tensors, exact: Sweep, actual: Sweep, spill: Spill, progress: Progress) -> None:
    """Replace the quantised matrices among `actual.tensors`. `exact` runs the source, or nearly."""
    rounded, todo = actual.tensors, list(stages(exact.outline.nodes))
    for done, stage in enumerate(todo):
        progress("calibrating", done, len(todo))
        names = [x.name for node in stage.nodes for x in node.weights if isinstance(x, Matrix)]
        names = ["token_embedding" if name not in source else name for name in names]  # a tied classifier
        formats = {name: rounded[name].format for name in names}
        if not all(format in SEARCHES for format in formats.values()):
            continue
        actual.run_to(stage.start)
        if isinstance(node := stage.nodes[0], Experts):
            exact.run_to(stage.start)
            before = list(exact.values)
            exact.run_to(stage.start + 1)
            both = list(map(operator.or_, before, exact.values, strict=True))  # their input, and their output
            made = round_experts(stage, node, source, formats, both, actual.values, exact.threads)
        else:
            exact.run_to(stage.start + stage.aims_at_output)
            made = _round_matmuls(stage, node, source, formats, exact, actual, spill)
        for name, rows in made.items():
            rounded[name] = spill.store(rows, source[name].shape, formats[name])
    progress("calibrating", len(todo), len(todo))


def _round_matmuls(
    stage: Stage,
    node: Matmul,
    source: Tensors,
    formats: dict[str, Format],
    exact: Sweep,
    actual: Sweep,
    spill: Spill,
) -> dict[str, np.ndarray]:
    """The stored rows of each."""
    statistics = _statistics(stage, node, source, exact.values, actual.values)
    fitted = _fitted(stage, [*formats], source, statistics)
    covariance = statistics.covariance()
    del statistics
    factors = balance(actual.outline.config, source, actual.tensors, [*formats], covariance.diagonal(), spill)
    for values in actual.values:  # balancing has divided the weights that make these inputs
        values[stage.input] /= factors
    covariance /= factors
    covariance /= factors[:, None]
    rounder = FeedbackRounder(covariance, list(formats.values()))

    def round_from(name: str, start: int) -> np.ndarray:
        weights = fitted(name, start, min(start + ROWS_AT_ONCE, source[name].rows))
        return rounder.round(weights * factors, formats[name])

    starts = {name: range(0, source[name].rows, ROWS_AT_ONCE) for name in formats}
    return {x: np.concatenate(in_parallel(partial(round_from, x), starts[x], exact.threads)) for x in formats}


def _fitted(
    stage: Stage, names: list[str], source: Tensors, statistics: Statistics
) -> Callable[[str, int, int], np.ndarray]:
    """How to get some rows of a matrix as they should be before rounding."""
    if names == ["token_embedding"]:  # a tied classifier must go on serving as the embedding
        return lambda name, start, stop: source[name].values(start, stop)
    if stage.aims_at_output:
        weights = statistics.corrected(source[names[0]].array())
        return lambda name, start, stop: weights[start:stop]
    correction = statistics.corrected(np.eye(stage.input.width, dtype=np.float32))
    return lambda name, start, stop: source[name].values(start, stop) @ correction


def _statistics(
    stage: Stage, node: Matmul, source: Tensors, exact: list[Values], actual: list[Values]
) -> Statistics:
    statistics = Statistics((node.output if stage.aims_at_output else stage.input).width, stage.input.width)
    for start in range(0, len(exact), TEXTS_AT_ONCE):
        theirs, ours = exact[start : start + TEXTS_AT_ONCE], actual[start : start + TEXTS_AT_ONCE]
        if stage.aims_at_output:
            wanted, emphasis = stage.wanted_output(theirs, ours)
            if isinstance(node.bias, NamedArray):
                wanted -= source[node.bias.name].array()
        else:
            wanted, emphasis = stacked(theirs, stage.input), stage.emphasis(ours)
        given = stacked(ours, stage.input)
        given *= emphasis
        wanted *= emphasis
        statistics.add(given, wanted)
    return statistics
