"""Stepping through the graph with a prompt, to see the data that a real step keeps to itself."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..backends.cpu.backend import CpuBackend
from ..backends.cpu.stepper import Stepper
from ..errors import Error
from ..graph.recording import Graph, Node
from ..kv_cache.pages import Batch, CacheLayer, KVCache, Sequence


class Trace(Iterator[tuple[Node, np.ndarray]]):
    """Computes a node when it is asked for one, and yields it with its (tokens, width) output.

    It has memory of its own, so the model's cache and its running requests are not touched.
    """

    def __init__(
        self,
        graph: Graph,
        tokens: list[int],
        layers: list[CacheLayer],
        threads: int,
        check_weights: Callable[[], None],
    ) -> None:
        self.tokens, self._check_weights = tokens, check_weights
        self._graph, self._layers, self._threads = graph, layers, threads
        self._stepper, self._done = Stepper(graph, *prompt_in(self.tokens, layers), threads), 0
        self._queries_and_keys: list[np.ndarray] = []  # of the latest attention

    def __next__(self) -> tuple[Node, np.ndarray]:
        if self._done == len(self._graph.nodes):
            raise StopIteration
        node = self._graph.nodes[self._done]
        if node.operation == "attention":
            self._queries_and_keys = [self._stepper.read(x) for x in node.tensors[:2]]
        self._stepper.run(self._done)
        self._check_weights()
        self._done += 1
        return node, self._stepper.read(node.output)

    def attention_weights(self) -> np.ndarray:
        """(heads, tokens, tokens), for the latest attention: how much each token took from each.

        The kernel never stores these. But it gives weights @ V, so rows of the identity as V bring them out.
        """
        if not self._queries_and_keys:
            raise Error("the trace has not come to an attention node yet")
        backend, q, k, v = self._attention_alone
        q[...], k[...] = self._queries_and_keys
        count, size = len(self.tokens), self._layers[0].head_size
        weights = np.empty((q.shape[1] // size, count, count), np.float32)
        for first in range(0, count, size):
            v.reshape(count, -1, size)[...] = np.eye(count, size, -first)[:, None]
            columns = backend.run().reshape(count, -1, size).transpose(1, 0, 2)
            weights[:, :, first : first + size] = columns[:, :, : count - first]
        return weights

    def predict(self, x: np.ndarray) -> np.ndarray:
        """(tokens, vocab_size): the logits, if the layers ended with the (tokens, dim) array `x`."""
        backend, given = self._classifier_alone
        if np.shape(x) != given.shape:
            raise Error(f"predict takes an array of shape {given.shape}, not {np.shape(x)}")
        given[...] = x
        logits = backend.run().copy()
        self._check_weights()
        return logits

    def timings(self) -> list[float]:
        """Each node's seconds, from a run of its own with no pauses in which threads would fall asleep."""
        stepper, seconds = Stepper(self._graph, *prompt_in(self.tokens, self._layers), self._threads), []
        for index in [*range(len(self._graph.nodes))] * 2:  # the first round waits for fresh memory
            start = time.perf_counter()
            stepper.run(index)
            seconds.append(time.perf_counter() - start)
        return np.reshape(seconds, (2, -1)).min(axis=0).tolist()

    @cached_property
    def _attention_alone(self) -> tuple[CpuBackend, np.ndarray, np.ndarray, np.ndarray]:
        q, k, v = (np.empty_like(self._queries_and_keys[i]) for i in (0, 1, 1))
        g, (batch, cache) = Graph(), prompt_in(self.tokens, self._layers[:1])
        result = g.attention(g.input(q), g.input(k), g.input(v), cache.layers[0], batch)
        return CpuBackend.for_graph(g, result, batch, cache, self._threads), q, k, v

    @cached_property
    def _classifier_alone(self) -> tuple[CpuBackend, np.ndarray]:
        """The graph's own last nodes, with an input in place of `keep_wanted`."""
        operations = [node.operation for node in self._graph.nodes]
        keep, *rest = self._graph.nodes[operations.index("keep_wanted") :]
        x = np.empty((len(self.tokens), keep.output.width), np.float32)
        graph = Graph([replace(keep, operation="input", inputs=(x,)), *rest])
        return CpuBackend.for_inputs(graph, rest[-1].output, self._threads), x


def prompt_in(tokens: list[int], layers: list[CacheLayer]) -> tuple[Batch, KVCache]:
    """A full batch, with its slots reserved in a cache of its own."""
    sequence, cache = Sequence(list(tokens)), KVCache(layers)
    cache.reserve(sequence, len(tokens))
    return Batch.of(sequence), cache
