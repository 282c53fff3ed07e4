"""Tracing many texts side by side, a stretch of the graph at a time.

Between stretches only the tensors that are still to be read are kept, and no weights. So memory does not
grow with a model's depth, and a weight may be changed until its node runs.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..analysis.tracing import prompt_in
from ..backends.cpu.stepper import Stepper
from ..convert.dtypes import load_tensors
from ..formats.checkpoint import StoredTensor, tensor_shapes
from ..graph.recording import Graph, Node, Tensor
from ..kv_cache.pages import Batch, CacheLayer, KVCache
from ..loading.resources import cache_layers
from ..model import Config, RunState, TransformerWeights, forward
from ..progress import no_progress
from ..quant.formats import F32, Matrix

type Values = dict[Tensor, np.ndarray]  # of one text, each (tokens, width)


class Outline:
    """What `forward` records for a config, with a stand-in for each weight."""

    def __init__(self, config: Config) -> None:
        self.config, graph = config, Graph()
        stand_ins = {
            name: Matrix(F32, shape, np.empty(0)) if len(shape) == 2 else np.empty(shape)
            for name, shape in tensor_shapes(config)
        }
        state = RunState(Batch(1), KVCache(cache_layers(config, F32.name)))
        self.logits = forward(graph, config, TransformerWeights.from_tensors(config, stand_ins), state)
        self.nodes = graph.nodes
        self._names = {id(stand_in): name for name, stand_in in stand_ins.items()}

    def name(self, operand: Any) -> str:
        """Of the weight that a node's input stands for. Empty for other inputs."""
        return self._names.get(id(operand), "")


class Sweep:
    def __init__(
        self, outline: Outline, tensors: dict[str, StoredTensor], texts: list[list[int]], threads: int
    ) -> None:
        """The texts are checked tokens, all of one length."""
        self._outline, self._tensors, self._texts, self._threads = outline, tensors, texts, threads
        self._done = 0
        self.values: list[Values] = [{} for _ in texts]

    def run_to(self, stop: int) -> None:
        """Compute the nodes before that index, for every text."""
        for index, values in enumerate(self._ahead(stop)):
            self.values[index] = values
        self._done = stop

    def logits(self) -> Iterator[np.ndarray]:
        """(tokens, vocab_size) for one text after the other."""
        nodes = self._outline.nodes
        for index, node in enumerate(nodes):
            if node.operation == "add" and index >= self._done:
                self.run_to(index + 1)
        return (values[self._outline.logits] for values in self._ahead(len(nodes)))

    def _ahead(self, stop: int) -> Iterator[Values]:
        outline = self._outline
        stretch = outline.nodes[self._done : stop]
        needed = {x for node in outline.nodes[stop:] for x in node.tensors} | {outline.logits}
        read = {x for node in stretch for x in node.tensors}
        given = {x: np.empty_like(array) for x, array in self.values[0].items() if x in read}

        # A text is read in one go, so no layer comes back for its keys, and all can share one cache layer.
        layers = cache_layers(outline.config, self._tensors["layers.0.wq"].format.name)[:1]
        batch, cache = prompt_in(self._texts[0], layers)
        nodes = [Node("input", x, (array,)) for x, array in given.items()]
        nodes += self._with_weights(stretch, layers[0])
        stepper = Stepper(Graph(nodes), batch, cache, self._threads)

        for text, before in zip(self._texts, self.values, strict=True):
            batch.chunks[0].sequence.tokens[:] = text
            stepper.restart()
            for x, array in given.items():
                array[...] = before[x]
            values = {x: array for x, array in before.items() if x in needed}
            for index, node in enumerate(nodes):
                stepper.run(index)
                if node.output in needed and node.output not in values:
                    values[node.output] = stepper.read(node.output)
            yield values

    def _with_weights(self, nodes: list[Node], cache_layer: CacheLayer) -> list[Node]:
        names = filter(None, (self._outline.name(x) for node in nodes for x in node.inputs))
        weights = load_tensors({name: self._tensors[name] for name in names}, no_progress)

        def real(operand: Any) -> Any:
            if isinstance(operand, CacheLayer):
                return cache_layer
            return weights.get(self._outline.name(operand), operand)

        return [replace(node, inputs=tuple(map(real, node.inputs))) for node in nodes]
