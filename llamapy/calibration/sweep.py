"""Tracing many texts side by side, a stretch of the graph at a time.

Between stretches only the tensors that are still to be read are kept, and no weights. So memory does not
grow with a model's depth, and a weight may be changed until its node runs.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from ..backends.cpu.backend import Cpu
from ..backends.executor import Stepper
from ..convert.memory import load_tensors
from ..families.assembly import assemble_weights, cache_layers, record_graph, tensor_shapes
from ..formats.checkpoint import Tensors
from ..graph.nodes import Add, Attention, Input, Node, SharedAttention, Tensor
from ..kv_cache import CacheLayer
from ..kv_cache.cache import lone_batch
from ..model import Config
from ..progress import no_progress
from ..quant.formats import F32
from ..quant.tiles import Matrix, NamedArray, Weight

type Values = dict[Tensor, np.ndarray]  # of one text, each (tokens, width)


class Outline:
    """What `forward` records for a config. Its weights have their names and shapes, but no data."""

    def __init__(self, config: Config) -> None:
        weights: dict[str, Any] = {}
        for name, shape in tensor_shapes(config):
            if len(shape) > 1:
                weights[name] = Matrix(F32, shape, np.empty(0), name)
            else:
                weights[name] = NamedArray(shape)
                weights[name].name = name
        graph = record_graph(config, assemble_weights(config, weights), cache_layers(config, F32))
        self.nodes = _with_own_caches(graph.nodes)
        self.config, self.logits = config, self.nodes[-1].output
        # Where a sum has just been made, few tensors are still to be read.
        self.pauses = [index + 1 for index, node in enumerate(self.nodes) if isinstance(node, Add)]


def _with_own_caches(nodes: list[Node]) -> list[Node]:
    """A cache lasts for one stretch. So a layer that reads another's stores those keys and values again."""
    owners = {node.cache: node for node in nodes if isinstance(node, Attention)}
    return [
        replace(owners[node.cache], output=node.output, q=node.q)
        if isinstance(node, SharedAttention)
        else node
        for node in nodes
    ]


class Sweep:
    def __init__(self, outline: Outline, tensors: Tensors, texts: list[list[int]], threads: int) -> None:
        """The texts are checked tokens, all of one length."""
        self.outline, self.tensors, self.texts, self.threads = outline, tensors, texts, threads
        self.done = 0
        self.values: list[Values] = [{} for _ in texts]

    def fork(self) -> Self:
        other = copy(self)
        other.values = list(self.values)
        return other

    def weights_to(self, stop: int) -> dict[str, Weight]:
        """Those that the nodes from here to that index need."""
        tensors = {"classifier": self.tensors["token_embedding"]} | self.tensors
        weights = (x for node in self.outline.nodes[self.done : stop] for x in node.weights)
        names = [x.name for x in weights if isinstance(x, Matrix | NamedArray)]
        return load_tensors({name: tensors[name] for name in names}, no_progress)

    def run_to(self, stop: int, weights: dict[str, Weight] | None = None) -> None:
        """Compute the nodes before that index, for every text, with its own weights or with these."""
        if stop > self.done:
            for index, values in enumerate(self._ahead(stop, weights)):
                self.values[index] = values
            self.done = stop

    def logits(self, last_weights: dict[str, Weight] | None = None) -> Iterator[np.ndarray]:
        """(tokens, vocab_size) for one text after the other."""
        for pause in self.outline.pauses:
            self.run_to(pause)
        return (values[self.outline.logits] for values in self._ahead(len(self.outline.nodes), last_weights))

    def _ahead(self, stop: int, weights: dict[str, Weight] | None) -> Iterator[Values]:
        outline = self.outline
        stretch = outline.nodes[self.done : stop]
        needed = {x for node in outline.nodes[stop:] for x in node.tensors} | {outline.logits}
        read = {x for node in stretch for x in node.tensors}
        given = {x: np.empty_like(array) for x, array in self.values[0].items() if x in read}

        stretch = self._with_weights(stretch, weights or self.weights_to(stop))
        layers = list({node.cache: None for node in stretch if isinstance(node, Attention)})
        batch, cache = lone_batch(self.texts[0], layers)
        nodes = [Input(x, array) for x, array in given.items()] + stretch
        stepper = Stepper(nodes, batch, cache, Cpu(self.threads))

        for text, before in zip(self.texts, self.values, strict=True):
            batch.chunks[0].sequence.tokens[:] = text
            for x, array in given.items():
                array[...] = before[x]
            values = {x: array for x, array in before.items() if x in needed}
            for index, node in enumerate(nodes):
                stepper.run(index)
                if node.output in needed and node.output not in values:
                    values[node.output] = stepper.read(node.output)
            yield values

    def _with_weights(self, nodes: list[Node], weights: dict[str, Weight]) -> list[Node]:
        layers = {x.index: x for x in cache_layers(self.outline.config, self.tensors["layers.0.wq"].format)}

        def real(operand: Any) -> Any:
            if isinstance(operand, CacheLayer):
                return layers[operand.index]
            return weights[operand.name] if isinstance(operand, Matrix | NamedArray) else operand

        return [node.with_operands(real) for node in nodes]
