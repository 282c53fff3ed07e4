"""The operations that a model is made of.

Calling one computes nothing: it checks the shapes and records a node. A back end replays the nodes
at every step, for whatever the batch then holds.
"""

import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import Error
from ..kv_cache.pages import Batch, CacheLayer
from ..quant.formats import Matrix


@dataclass(frozen=True, eq=False)
class Tensor:
    """A (tokens, width) float32 array that exists only while a step runs."""

    width: int
    wanted_only: bool = False  # has rows just for the tokens that want logits

    @property
    def shape(self) -> str:
        return f"({'wanted' if self.wanted_only else 'tokens'}, {self.width})"


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    operation: str
    output: Tensor
    inputs: tuple[Any, ...]  # tensors, weights and settings, in the order of the operation's parameters
    # For readers only.
    line: int = 0  # of the code that recorded it
    name: str = ""
    layer: int | None = None

    def __repr__(self) -> str:
        return f"{self.name or 'node'}: {self.operation} -> {self.output.shape}"

    @property
    def tensors(self) -> list[Tensor]:
        """The inputs that other nodes compute."""
        return [x for x in self.inputs if isinstance(x, Tensor)]


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)

    def input(self, values: np.ndarray) -> Tensor:
        """out = values, whatever they are when the graph runs"""
        fits = (
            values.ndim == 2 and values.size > 0 and values.dtype == np.float32 and values.flags.c_contiguous
        )
        _check(fits, "an input must be a contiguous (tokens, width) array of float32")
        return self._record("input", Tensor(values.shape[1]), values)

    def embed(self, table: Matrix, batch: Batch) -> Tensor:
        """out[t] = table[token of t]"""
        return self._record("embed", Tensor(table.shape[1]), table, batch)

    def rmsnorm(self, x: Tensor, weight: np.ndarray, epsilon: float) -> Tensor:
        """out = x / sqrt(mean(x²) + epsilon) * weight. A shorter weight norms each head of its size."""
        _check(x.width % len(weight) == 0, f"rmsnorm of width {x.width} with weights {weight.shape}")
        return self._record("rmsnorm", Tensor(x.width, x.wanted_only), x, weight, float(epsilon))

    def matmul(self, x: Tensor, weight: Matrix, bias: np.ndarray | None = None) -> Tensor:
        """out = x @ weight.T + bias: (tokens, inputs) by (outputs, inputs) gives (tokens, outputs)"""
        _check(weight.shape[1] == x.width, f"matmul of width {x.width} with weights {weight.shape}")
        _check(bias is None or bias.shape == weight.shape[:1], f"the bias of weights {weight.shape}")
        return self._record("matmul", Tensor(weight.shape[0], x.wanted_only), x, weight, bias)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        """out = a + b"""
        return self._record("add", _common_shape(a, b), a, b)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        """out = gate * sigmoid(gate) * up"""
        return self._record("swiglu", _common_shape(gate, up), gate, up)

    def rotations(self, frequencies: np.ndarray, magnitude: float, batch: Batch) -> Tensor:
        """out[t, 2j], out[t, 2j + 1] = magnitude * cosine and sine of (position of t * frequencies[j])"""
        return self._record("rotations", Tensor(2 * len(frequencies)), frequencies, float(magnitude), batch)

    def rope(self, x: Tensor, rotations: Tensor) -> Tensor:
        """Turn the pair (2j, 2j + 1) of every head by the token's j-th rotation."""
        _check(x.width % rotations.width == 0, f"rope of width {x.width} in heads of {rotations.width}")
        _check(not x.wanted_only, "rope needs a row for every token")
        return self._record("rope", Tensor(x.width), x, rotations)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, cache: CacheLayer, batch: Batch) -> Tensor:
        """Put k and v in the cache. Then, for each head, out[t] = softmax(q[t] @ K.T / sqrt(head_size)) @ V,
        where K and V are what t's sequence has cached up to t's position, within the cache's window.

        Neighbouring query heads share a key-value head when there are fewer of those.
        """
        kv_width = cache.kv_heads * cache.head_size
        fits = k.width == v.width == kv_width and q.width % kv_width == 0
        _check(fits, f"attention of widths {q.width}, {k.width}, {v.width} over a cache of width {kv_width}")
        _check(not any(x.wanted_only for x in (q, k, v)), "attention needs a row for every token")
        return self._record("attention", Tensor(q.width), q, k, v, cache, batch)

    def keep_wanted(self, x: Tensor, batch: Batch) -> Tensor:
        """out = the rows of x whose tokens want logits"""
        _check(not x.wanted_only, "keep_wanted needs a row for every token")
        return self._record("keep_wanted", Tensor(x.width, wanted_only=True), x, batch)

    def _record(self, operation: str, output: Tensor, *inputs: Any) -> Tensor:
        self.nodes.append(Node(operation, output, inputs, line=sys._getframe(2).f_lineno))
        return output


def _common_shape(a: Tensor, b: Tensor) -> Tensor:
    _check((a.width, a.wanted_only) == (b.width, b.wanted_only), f"{a} beside {b}")
    return Tensor(a.width, a.wanted_only)


def _check(fits: bool, problem: str) -> None:
    if not fits:
        raise Error(f"shapes do not fit: {problem}")
