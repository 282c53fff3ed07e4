"""What both views say about a node."""

from typing import Any

from ...graph.nodes import Node, Tensor
from ...quant.formats import F32
from ...quant.tiles import Matrix


def described(nodes: list[Node]) -> list[dict[str, Any]]:
    names: dict[Tensor, str] = {node.output: node.name for node in nodes}
    return [
        {
            "name": node.name,
            "layer": node.layer,
            "operation": node.operation,
            "inputs": [names[x] for x in node.tensors],
            "weights": [
                {"format": (x.format if isinstance(x, Matrix) else F32).name, "shape": x.shape}
                for x in node.weights
            ],
            "rows": "wanted" if node.output.wanted_only else "tokens",
            "width": node.output.width,
        }
        for node in nodes
    ]
