"""Stepping through the graph with a prompt, to see the data that a real step keeps to itself."""

import time
from collections.abc import Iterator
from functools import cached_property
from itertools import dropwhile

import numpy as np

from ..backends import reference_extended as reference
from ..backends.executor import Executor, Stepper
from ..backends.splitting import Placement
from ..engine.runner import ModelRunner
from ..errors import Error
from ..graph.nodes import Attends, Attention, Input, KeepWanted, Node, SharedAttention, SinkAttention
from ..kv_cache import CacheLayer
from ..kv_cache.cache import lone_batch


class Trace(Iterator[tuple[Node, np.ndarray]]):
    """Computes a node when it is asked for one, and yields it with its (tokens, width) output.

    It has memory of its own, so the model's cache and its running requests are not touched.
    """

    def __init__(self, model: ModelRunner, tokens: list[int]) -> None:
        self.tokens, self.nodes, self._model = tokens, model.graph.nodes, model
        self._stepper, self._done = self._new_stepper(), 0
        self._attention: tuple[Attends, np.ndarray] | None = None  # the latest, and its queries
        self._keys: dict[CacheLayer, np.ndarray] = {}  # the latest, and those that later layers share
        self._shared = {node.cache for node in self.nodes if isinstance(node, SharedAttention)}

    def __next__(self) -> tuple[Node, np.ndarray]:
        if self._done == len(self.nodes):
            raise StopIteration
        if isinstance(node := self.nodes[self._done], Attention):
            self._keys = {layer: keys for layer, keys in self._keys.items() if layer in self._shared}
            self._keys[node.cache] = self._stepper.read(node.k).reshape(
                len(self.tokens), node.cache.kv_heads, -1
            )
        if isinstance(node, Attends):
            self._attention = node, self._stepper.read(node.q)
        self._stepper.run(self._done)
        self._model.check_weights()
        self._done += 1
        return node, self._stepper.read(node.output)

    def attention_weights(self) -> np.ndarray:
        """(heads, tokens, tokens), for the latest attention. The kernels never store these."""
        if not self._attention:
            raise Error("the trace has not come to an attention node yet")
        node, q = self._attention
        keys = self._keys[node.cache]
        weights = np.empty((q.shape[1] // keys.shape[2], len(q), len(q)), np.float32)
        for head, queries in enumerate(np.hsplit(q, len(weights))):  # one at a time, to save memory
            own_keys = keys[:, [head * keys.shape[1] // len(weights)]]
            scores = reference.attention_scores(queries, own_keys, node.cache.window)
            if isinstance(node, SinkAttention):
                weights[head] = reference.beside_sinks(scores, node.sinks[[head]])[0]
            else:
                weights[head] = reference.softmax(scores)[0]
        return weights

    def predict(self, x: np.ndarray) -> np.ndarray:
        """(tokens, vocab_size): the logits, if the layers ended with the (tokens, dim) array `x`."""
        executor, given = self._classifier_alone
        if np.shape(x) != given.shape:
            raise Error(f"predict takes an array of shape {given.shape}, not {np.shape(x)}")
        given[...] = x
        logits = executor.run().copy()
        self._model.check_weights()
        return logits

    def timings(self) -> list[float]:
        """Each node's seconds, from a run of its own with no pauses in which threads would fall asleep."""
        stepper, seconds = self._new_stepper(), []
        for index in [*range(len(self.nodes))] * 2:  # twice, since the first run must wait for new memory
            start = time.perf_counter()
            stepper.run(index)
            seconds.append(time.perf_counter() - start)
        return np.reshape(seconds, (2, -1)).min(axis=0).tolist()

    def _new_stepper(self) -> Stepper:
        batch, cache = lone_batch(self.tokens, self._model.cache.layers)
        return Stepper(self.nodes, batch, cache, self._model.placement.host)

    @cached_property
    def _classifier_alone(self) -> tuple[Executor, np.ndarray]:
        """The graph's own last nodes, with an input in place of `keep_wanted`."""
        keep, *rest = dropwhile(lambda node: not isinstance(node, KeepWanted), self.nodes)
        x, host = np.empty((len(self.tokens), keep.output.width), np.float32), self._model.placement.host
        return Executor([Input(keep.output, x), *rest], *lone_batch(self.tokens), Placement(host)), x
