"""Fusing that serves every device."""

from collections import Counter
from dataclasses import replace

from ..graph.recording import Node, Tensor


def count_readers(nodes: list[Node]) -> Counter[Tensor]:
    return Counter(x for node in nodes for x in node.tensors)


def fuse_additions(nodes: list[Node], readers: Counter[Tensor]) -> list[Node]:
    """A matmul can add a tensor to its sums while they are still in registers, in place of a bias."""
    fused: list[Node] = []
    for node in nodes:
        match node.operation, node.inputs:
            case "add", (addend, product) if (
                _ends_with_plain_matmul(fused, product) and readers[product] == 1
            ):
                node = replace(node, operation="matmul", inputs=(*fused.pop().inputs[:2], addend))
        fused.append(node)
    return fused


def _ends_with_plain_matmul(nodes: list[Node], output: Tensor) -> bool:
    return any(x.operation == "matmul" and x.output is output and x.inputs[2] is None for x in nodes[-1:])
