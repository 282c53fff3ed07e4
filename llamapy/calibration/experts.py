"""Rounding a layer's experts. Each is fitted to the tokens that chose it, as far as it matters to them."""

import numpy as np

from ..backends.reference_extended import GATES
from ..formats.checkpoint import Tensors
from ..graph.nodes import Experts
from ..quant.formats import Format
from ..quant.tiles import NamedArray
from .parallel import in_parallel
from .rounding import FeedbackRounder
from .stages import Stage, stacked
from .statistics import Statistics
from .sweep import Values

COVARIANCE_BYTES = 2 << 30  # for all the experts that are rounded at once


def round_experts(
    stage: Stage,
    node: Experts,
    source: Tensors,
    formats: dict[str, Format],
    exact: list[Values],
    actual: list[Values],
    threads: int,
) -> dict[str, np.ndarray]:
    """The stored rows of `w1`, `w3` and `w2`."""
    (count, hidden_dim, dim), names = node.w1.shape, (node.w1.name, node.w3.name, node.w2.name)
    threads = min(threads, max(COVARIANCE_BYTES // (16 * max(hidden_dim, dim) ** 2), 1))
    x, (chosen, shares) = stacked(actual, node.x), np.hsplit(stacked(actual, node.routes), 2)
    shortfall, emphasis = stage.wanted_output(exact, actual)
    shared = Statistics(dim, dim)
    shared.add(x * stage.emphasis(actual), stacked(exact, node.x) * stage.emphasis(actual))
    correction, usual = shared.corrected(np.eye(dim, dtype=np.float32)), shared.covariance()

    def matrix(name: str, expert: int) -> np.ndarray:
        return source[name].values(expert * source[name].height, (expert + 1) * source[name].height)

    def bias(vector: np.ndarray | None, expert: int) -> np.ndarray | float:
        return (
            source[vector.name].array().reshape(count, -1)[expert] if isinstance(vector, NamedArray) else 0.0
        )

    def routed(expert: int) -> tuple[np.ndarray, np.ndarray]:
        """Its tokens, and its share in each one's sum: (tokens,) and (tokens, 1)."""
        tokens, ranks = np.nonzero(chosen == expert)
        return tokens, shares[tokens, ranks, None]

    def first_half(expert: int) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """The rows of `w1` and `w3`, and with those the input of `w2` and its output."""
        (tokens, share), own = routed(expert), Statistics(0, dim)
        given = x[tokens]
        own.add(given * (share * emphasis[tokens]))
        trust = len(tokens) / (len(tokens) + dim)  # an expert that few tokens chose goes by all of them
        rounder = FeedbackRounder(
            trust * own.covariance() + (1 - trust) * usual, [formats[x] for x in names[:2]]
        )
        rows, halves = [], []
        for name, vector in zip(names, (node.b1, node.b3), strict=False):
            rows.append(rounder.round(matrix(name, expert) @ correction, formats[name]))
            halves.append(given @ formats[name].decode(rows[-1])[:, :dim].T + bias(vector, expert))
        h = GATES[node.gate](*halves)
        return rows, h, (h @ matrix(names[2], expert).T + bias(node.b2, expert)) * share

    def second_half(expert: int) -> np.ndarray:
        """Each of a token's experts makes up its part of what their sum lacks."""
        (tokens, share), own, weights = routed(expert), Statistics(dim, hidden_dim), matrix(names[2], expert)
        weight = share * emphasis[tokens]
        own.add(hidden[expert] * weight, shortfall[tokens] * (weight * share / squares[tokens]))
        weights = weights + own.corrected(np.zeros_like(weights))
        return FeedbackRounder(own.covariance(), [formats[names[2]]]).round(weights, formats[names[2]])

    rows, hidden, outputs = zip(*in_parallel(first_half, range(count), threads), strict=True)
    for expert, output in enumerate(outputs):
        shortfall[routed(expert)[0]] -= output
    del outputs
    squares = np.square(shares).sum(axis=1, keepdims=True) + 1e-12
    by_matrix = *zip(*rows, strict=True), in_parallel(second_half, range(count), threads)
    return dict(zip(names, map(np.concatenate, by_matrix), strict=True))
