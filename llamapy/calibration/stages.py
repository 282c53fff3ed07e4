"""The places in a graph where matrices are rounded, and what the two models have there."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..graph.nodes import Add, Experts, Matmul, Node, Scale, Tensor
from .sweep import Values

FIRST_TOKEN = 30  # the weight of errors at a text's first token, which all later tokens attend to


class Stage(NamedTuple):
    """Matmuls that follow each other and read one input, or else one node of experts."""

    start: int  # among the graph's nodes
    nodes: list[Matmul | Experts]
    residual: Tensor | None  # that the output is added to
    gain: float  # that multiplies the output before that

    @property
    def input(self) -> Tensor:
        return self.nodes[0].x

    @property
    def aims_at_output(self) -> bool:
        """If not, it aims at the source's input, which is narrower than the output and determines it."""
        is_narrowing = len(self.nodes) == 1 and self.nodes[0].output.width <= self.input.width
        return is_narrowing or self.residual is not None

    def wanted_output(self, exact: list[Values], actual: list[Values]) -> tuple[np.ndarray, np.ndarray]:
        """The output that would give the source's sum with the residual, and each token's emphasis.

        A large sum's errors count less, since a norm follows.
        """
        wanted = stacked(exact, self.nodes[0].output)
        if self.residual:
            wanted += stacked(exact, self.residual) / self.gain
        sizes = np.linalg.norm(wanted, axis=1, keepdims=True) + 1e-6
        if self.residual:
            wanted -= stacked(actual, self.residual) / self.gain
        return wanted, self.emphasis(actual) / sizes

    def emphasis(self, texts: list[Values]) -> np.ndarray:
        """(tokens, 1)"""
        emphasis = np.ones((len(texts), len(texts[0][self.input])), np.float32)
        emphasis[:, 0] = FIRST_TOKEN**0.5
        return emphasis.reshape(-1, 1)


def stages(nodes: list[Node]) -> Iterator[Stage]:
    """Every matmul is in one."""
    start = 0
    for _, group in groupby(nodes, lambda node: (type(node), node.operands.get("x"))):
        run = list(group)
        if products := [node for node in run if isinstance(node, Matmul | Experts)]:
            yield Stage(start, products, *_residual(run[0].output, nodes[start + 1 : start + 3]))
        start += len(run)


def _residual(output: Tensor, following: list[Node]) -> tuple[Tensor | None, float]:
    match following:
        case [Add(a=residual, b=addend), *_] if addend is output:
            return residual, 1.0
        case [Scale(x=x) as scale, Add(a=residual, b=addend)] if x is output and addend is scale.output:
            return residual, scale.factor.item()
    return None, 1.0


def stacked(texts: list[Values], tensor: Tensor) -> np.ndarray:
    """(tokens of all the texts, width)"""
    return np.concatenate([values[tensor] for values in texts])
