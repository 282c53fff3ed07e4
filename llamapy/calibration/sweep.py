"""Tracing many texts side by side, a stretch of the graph at a time.

Between stretches only the tensors that are still to be read are kept, and no weights. So memory does not
grow with a model's depth, and a weight may be changed until its node runs.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..backends.cpu.backend import Cpu
from ..backends.executor import Stepper
from ..convert.memory import load_tensors
from ..families.assembly import assemble_weights, cache_layers, record_graph, tensor_shapes
from ..formats.checkpoint import Tensors
from ..graph.nodes import Add, Attention, Input, Node, Tensor
from ..kv_cache import CacheLayer
from ..kv_cache.cache import lone_batch
from ..model import Config
from ..progress import no_progress
from ..quant.formats import F32
from ..quant.tiles import Matrix, NamedArray

type Values = dict[Tensor, np.ndarray]  # of one text, each (tokens, width)


class Outline:
    """What `forward` records for a config. Its weights have their names and shapes, but no data."""

    def __init__(self, config: Config) -> None:
        weights: dict[str, Any] = {}
        for name, shape in tensor_shapes(config):
            if len(shape) == 2:
                weights[name] = Matrix(F32, shape, np.empty(0), name)
            else:
                weights[name] = NamedArray(shape)
                weights[name].name = name
        self.nodes = record_graph(config, assemble_weights(config, weights), cache_layers(config, F32)).nodes
        self.config, self.logits = config, self.nodes[-1].output


class Sweep:
    def __init__(self, outline: Outline, tensors: Tensors, texts: list[list[int]], threads: int) -> None:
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
            if isinstance(node, Add) and index >= self._done:
                self.run_to(index + 1)
        return (values[self._outline.logits] for values in self._ahead(len(nodes)))

    def _ahead(self, stop: int) -> Iterator[Values]:
        outline = self._outline
        stretch = outline.nodes[self._done : stop]
        needed = {x for node in outline.nodes[stop:] for x in node.tensors} | {outline.logits}
        read = {x for node in stretch for x in node.tensors}
        given = {x: np.empty_like(array) for x, array in self.values[0].items() if x in read}

        stretch = self._with_weights(stretch)
        layers = [node.cache for node in stretch if isinstance(node, Attention)]
        batch, cache = lone_batch(self._texts[0], layers)
        nodes = [Input(x, array) for x, array in given.items()] + stretch
        stepper = Stepper(nodes, batch, cache, Cpu(self._threads))

        for text, before in zip(self._texts, self.values, strict=True):
            batch.chunks[0].sequence.tokens[:] = text
            for x, array in given.items():
                array[...] = before[x]
            values = {x: array for x, array in before.items() if x in needed}
            for index, node in enumerate(nodes):
                stepper.run(index)
                if node.output in needed and node.output not in values:
                    values[node.output] = stepper.read(node.output)
            yield values

    def _with_weights(self, nodes: list[Node]) -> list[Node]:
        tensors = {"classifier": self._tensors["token_embedding"]} | self._tensors
        names = [x.name for node in nodes for x in node.weights if isinstance(x, Matrix | NamedArray)]
        weights = load_tensors({name: tensors[name] for name in names}, no_progress)
        layers = cache_layers(self._outline.config, tensors["layers.0.wq"].format)

        def real(operand: Any) -> Any:
            if isinstance(operand, CacheLayer):
                return layers[operand.index]
            return weights[operand.name] if isinstance(operand, Matrix | NamedArray) else operand

        return [node.with_operands(real) for node in nodes]
