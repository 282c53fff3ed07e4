"""Fusing that serves every device."""

from collections import Counter
from dataclasses import replace

from ..graph.nodes import Add, Matmul, Node, Tensor


def count_readers(nodes: list[Node]) -> Counter[Tensor]:
    return Counter(x for node in nodes for x in node.tensors)


def fuse_additions(nodes: list[Node], readers: Counter[Tensor]) -> list[Node]:
    """A matmul can add a tensor to its sums while they are still in registers, in place of a bias."""
    fused: list[Node] = []
    for node in nodes:
        match fused[-1:], node:
            case [Matmul(bias=None) as product], Add(a=a, b=b) if product.output is b and readers[b] == 1:
                fused[-1] = replace(product, output=node.output, bias=a, name=node.name)
            case _:
                fused.append(node)
    return fused
