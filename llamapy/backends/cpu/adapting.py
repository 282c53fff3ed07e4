"""From the operations that a model records to the steps that the CPU's kernels take. No bit changes."""

from dataclasses import replace
from typing import Any

from ...graph.nodes import Attention, Matmul, Node, Rmsnorm, Tensor
from ...kv_cache import CacheLayer
from ...quant.formats import BF16, BLOCK, Format, padded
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


class Attend(Attention):
    """Its output is a partial result for each piece of the context."""


class Combine(Node):
    partials: Tensor
    cache: CacheLayer


def in_kernel_steps(nodes: list[Node]) -> list[Node]:
    """Some operations take two kernels. Every recorded tensor is still computed."""
    rounded: dict[tuple[Any, ...], Tensor] = {}
    steps: list[Node] = []
    for node in nodes:
        label: dict[str, Any] = {"name": node.name, "layer": node.layer}
        match node:
            case Matmul(x=x, weight=weight) if rounding := _rounding(x, weight.format):
                if (key := tuple(rounding.operands.values())) not in rounded:  # once, for all that read x
                    rounding.name, rounding.layer = f"{node.name}_input", node.layer
                    rounded[key] = rounding.output
                    steps.append(rounding)
                node = replace(node, x=rounded[key])
            case Rmsnorm(x=x, weight=weight) if len(weight) < x.width:
                node = RmsnormHeads(node.output, x, weight, node.epsilon, len(weight), **label)
            case Attention(q=q, cache=cache):
                partials = Tensor(q.width // cache.head_size * (padded(cache.head_size) + 2))
                steps.append(Attend(partials, **node.operands, name=f"{node.name}_parts", layer=node.layer))
                node = Combine(node.output, partials, cache, **label)
        steps.append(node)
    return steps


def _rounding(x: Tensor, format: Format) -> Node | None:
    """The node that rounds x for a product with weights of that format, if it needs one."""
    if format.quantized:
        words = padded(x.width) // BLOCK * activation_words(format.run)
        return QuantizeActivations(Tensor(words, x.wanted_only), x, format.zero_point, format.run)
    if format is BF16 and current_target().multiplies_bf16:
        return NarrowActivations(Tensor(padded(x.width) // 2, x.wanted_only), x)
    return None
