"""From the operations that a model records to the steps that the GPU takes."""

from collections import Counter
from dataclasses import replace

from ...graph.recording import Node, Tensor


def inputs_first(nodes: list[Node]) -> list[Node]:
    """They are copied in before the first kernel starts, so their places must be free from then on."""
    return sorted(nodes, key=lambda node: node.operation != "input")


def fuse_ropes(nodes: list[Node], readers: Counter[Tensor]) -> list[Node]:
    """Attention can turn queries and keys as it reads them. It then has the rotations as a last input."""
    ropes = {x.output: x.inputs for x in nodes if x.operation == "rope" and readers[x.output] == 1}
    fused, spared = [], set()
    for node in nodes:
        match node.operation, node.inputs:
            case "attention", (q, k, v, cache, batch) if q in ropes and k in ropes:
                (plain_q, rotations), (plain_k, key_rotations) = ropes[q], ropes[k]
                if rotations is key_rotations and rotations.width == cache.head_size:
                    spared |= {q, k}
                    node = replace(node, inputs=(plain_q, plain_k, v, cache, batch, rotations))
        fused.append(node)
    return [node for node in fused if node.output not in spared]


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
    same_input = len(a.tensors) == 1 and a.tensors == b.tensors
    return a.operation == b.operation == "matmul" and same_input and a.inputs[1].format is b.inputs[1].format
