"""Names for the nodes of a model's graph. They follow from the weights, so `forward` need not give any."""

from collections import Counter
from dataclasses import replace

import numpy as np

from ..graph.recording import Graph, Node, Tensor
from ..model import TransformerWeights
from ..quant.formats import Matrix

type Label = tuple[int | None, str]  # (layer, name within it)


def weights_of(node: Node) -> list[Matrix | np.ndarray]:
    return [x for x in node.inputs if isinstance(x, Matrix | np.ndarray)]


def labelled(graph: Graph, weights: TransformerWeights) -> Graph:
    """A node is named after its weight, as `layers.0.wq`, or else after its operation, as `layers.0.swiglu`.
    Where a layer repeats an operation, its newest input is added, as in `layers.0.rope_wq`."""
    owners: dict[int, Label] = {id(weights.final_norm): (None, "final_norm")}
    for index, layer_weights in enumerate(weights.layers):
        owners |= {id(weight): (index, name) for name, weight in vars(layer_weights).items()}

    labels: list[Label] = []
    makers: dict[Tensor, int] = {}  # the index of each tensor's node
    for node in graph.nodes:
        if own := [owners[id(weight)] for weight in weights_of(node) if id(weight) in owners]:
            labels.append(own[0])
        elif weights_of(node) or node.operation == "keep_wanted":  # before the layers, or after them
            labels.append((None, "classifier" if node.operation == "matmul" else node.operation))
        else:
            labels.append((labels[-1][0], node.operation))
        makers[node.output] = len(makers)

    uses, nodes = Counter(labels), []
    for node, (layer, name) in zip(graph.nodes, labels, strict=True):
        if uses[layer, name] > 1:
            name += "_" + labels[max(makers[x] for x in node.tensors)][1]
        nodes.append(replace(node, name=name if layer is None else f"layers.{layer}.{name}", layer=layer))
    return Graph(nodes)
