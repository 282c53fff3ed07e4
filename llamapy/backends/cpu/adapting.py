"""From the operations that a model records to the steps that the CPU's kernels take. No bit changes."""

from dataclasses import replace
from typing import Any

from ...graph.recording import Node, Tensor
from ...quant.formats import BF16, BLOCK, Format, padded
from .abi import activation_words
from .target import current_target


def in_kernel_steps(nodes: list[Node]) -> list[Node]:
    """Some operations take two kernels. Every recorded tensor is still computed."""
    rounded: dict[tuple[Any, ...], Tensor] = {}
    steps: list[Node] = []
    for node in nodes:
        match node.operation, node.inputs:
            case "matmul", (x, weight, bias) if rounding := _rounding(x, weight.format):
                if rounding.inputs not in rounded:  # once, for all the matmuls that read x
                    rounded[rounding.inputs] = rounding.output
                    steps.append(replace(rounding, name=f"{node.name}_input", layer=node.layer))
                node = replace(node, inputs=(rounded[rounding.inputs], weight, bias))
            case "rmsnorm", (x, weight, _) if len(weight) < x.width:
                node = replace(node, operation="rmsnorm_heads", inputs=(*node.inputs, len(weight)))
            case "attention", (q, _, _, cache, batch):
                heads = q.width // cache.head_size
                partials = Tensor(heads * (padded(cache.head_size) + 2))
                steps.append(replace(node, operation="attend", output=partials, name=f"{node.name}_parts"))
                node = replace(node, operation="combine", inputs=(partials, cache, batch))
        steps.append(node)
    return steps


def _rounding(x: Tensor, format: Format) -> Node | None:
    """What makes activations fit to be multiplied by weights of that format, unless they are."""
    if format.quantized:
        words = padded(x.width) // BLOCK * activation_words(format.run)
        return Node("quantize_activations", Tensor(words, x.wanted_only), (x, format.zero_point, format.run))
    if format is BF16 and current_target().multiplies_bf16:
        return Node("narrow_activations", Tensor(padded(x.width) // 2, x.wanted_only), (x,))
    return None
