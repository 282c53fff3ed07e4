"""From the operations that a model records to the steps that the CPU's kernels take. No bit changes."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...graph.nodes import GATES, Attends, Experts, Matmul, Node, Rmsnorm, Tensor
from ...kv_cache import CacheLayer
from ...quant.formats import BF16, BLOCK, Format, padded
from ...quant.tiles import Matrix
from .abi import activation_words
from .target import current_target


class QuantizeActivations(Node):
    """To int8, for quantised weights."""

    x: Tensor
    zero_point: int  # of the weights' format, as is `run`
    run: int


class NarrowActivations(Node):
    """To bf16."""

    x: Tensor


class RmsnormHeads(Rmsnorm):
    head_size: int


class Attend(Attends):
    """Its output is a partial result for each piece of the context."""

    k: Tensor | None
    v: Tensor | None


class Combine(Node):
    partials: Tensor
    cache: CacheLayer
    sinks: np.ndarray | None


# The steps of `experts`, which `kernels/experts.py` explains.


class SortChoices(Node):
    routes: Tensor
    experts: int


class Spread(Node):
    x: Tensor
    sorting: Tensor
    experts: int
    count: int


class ExpertMatmul(Node):
    x: Tensor
    weight: Matrix
    bias: np.ndarray | None
    sorting: Tensor


class WeightedSum(Node):
    results: Tensor
    routes: Tensor
    sorting: Tensor
    experts: int


def in_kernel_steps(nodes: list[Node]) -> list[Node]:
    """Some operations take several kernels. Every recorded tensor is still computed."""
    steps = _Steps()
    for node in nodes:
        steps.compute(node)
    return steps.nodes


class _Steps:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._made: dict[tuple[Any, ...], Tensor] = {}

    def compute(self, node: Node) -> None:
        self._node, out = node, node.output
        match node:
            case Matmul(x=x, weight=weight):
                rounded = self._rounded(x, weight.format)
                self.nodes.append(node if rounded is x else replace(node, x=rounded))
            case Rmsnorm(x=x, weight=weight) if len(weight) < x.width:
                self._add(RmsnormHeads(out, x, weight, node.epsilon, len(weight)))
            case Attends(q=q, cache=cache):
                k, v, sinks = map(node.operands.get, ("k", "v", "sinks"))
                partials = Tensor(q.width // cache.head_size * (padded(cache.head_size) + 2))
                self._add(Combine(out, self._add(Attend(partials, q, cache, k, v), "_parts"), cache, sinks))
            case Experts():
                self._experts(node)
            case _:
                self.nodes.append(node)

    def _experts(self, node: Experts) -> None:
        (experts, hidden, _), count, wanted = node.w1.shape, node.routes.width // 2, node.x.wanted_only
        table = Tensor(2 * (experts + 1) + count, wanted)
        sorting = self._add(SortChoices(table, node.routes, experts), "_order")

        def for_choices(width: int) -> Tensor:
            return Tensor(width, wanted, repeats=count)

        def first_product(weight: Matrix, bias: np.ndarray | None, name: str) -> Tensor:
            x = self._rounded(node.x, weight.format, name)
            x = self._add(Spread(for_choices(x.width), x, sorting, experts, count), f"{name}_rows")
            return self._add(ExpertMatmul(for_choices(hidden), x, weight, bias, sorting), name)

        gate, up = first_product(node.w1, node.b1, "_w1"), first_product(node.w3, node.b3, "_w3")
        h = self._add(GATES[node.gate](for_choices(hidden), gate, up), f"_{node.gate}")
        h = self._rounded(h, node.w2.format, "_w2")
        results = self._add(ExpertMatmul(for_choices(node.x.width), h, node.w2, node.b2, sorting), "_w2")
        self._add(WeightedSum(node.output, results, node.routes, sorting, experts))

    def _rounded(self, x: Tensor, format: Format, name: str = "") -> Tensor:
        """x as a product with weights of that format takes it."""
        if format.quantized:
            words = replace(x, width=padded(x.width) // BLOCK * activation_words(format.run))
            return self._add(QuantizeActivations(words, x, format.zero_point, format.run), f"{name}_input")
        if format is BF16 and current_target().multiplies_bf16:
            return self._add(NarrowActivations(replace(x, width=padded(x.width) // 2), x), f"{name}_input")
        return x

    def _add(self, step: Node, suffix: str = "") -> Tensor:
        """A step that prepares an input is taken only once, for all the products that read it."""
        prepares = isinstance(step, QuantizeActivations | NarrowActivations | Spread)
        key = (type(step), *step.operands.values()) if prepares else (step,)
        if key not in self._made:
            step.name, step.layer, self._made[key] = self._node.name + suffix, self._node.layer, step.output
            self.nodes.append(step)
        return self._made[key]
