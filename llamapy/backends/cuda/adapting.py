"""From the operations that a model records to the steps that the GPU takes."""

from collections import Counter

from ...graph.nodes import Attention, Input, Matmul, Node, Rope, Tensor


class RopeAttention(Attention):
    """Turns the queries and keys as it reads them."""

    rotations: Tensor


def inputs_first(nodes: list[Node]) -> list[Node]:
    """They are copied in before the first kernel starts, so their places must be free from then on."""
    return sorted(nodes, key=lambda node: not isinstance(node, Input))


def fuse_ropes(nodes: list[Node], readers: Counter[Tensor]) -> list[Node]:
    ropes = {node.output: node for node in nodes if isinstance(node, Rope) and readers[node.output] == 1}
    fused, spared = [], set[Node]()
    for node in nodes:
        if type(node) is Attention and (q := ropes.get(node.q)) and (k := ropes.get(node.k)):
            turns = q.rotations
            if turns is k.rotations and turns.width == node.cache.head_size:
                spared |= {q, k}
                operands = q.x, node.cache, k.x, node.v, turns
                node = RopeAttention(node.output, *operands, name=node.name, layer=node.layer)
        fused.append(node)
    return [node for node in fused if node not in spared]


def in_launch_groups(nodes: list[Node]) -> list[list[Node]]:
    """Up to three matmuls in a row go together, if they read nothing but the same input."""
    groups: list[list[Node]] = []
    for node in nodes:
        if groups and len(groups[-1]) < 3 and _alike(groups[-1][0], node):
            groups[-1].append(node)
        else:
            groups.append([node])
    return groups


def _alike(a: Node, b: Node) -> bool:
    same_format = isinstance(a, Matmul) and isinstance(b, Matmul) and a.weight.format is b.weight.format
    return same_format and len(a.tensors) == 1 and a.tensors == b.tensors
