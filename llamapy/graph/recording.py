"""Recording a graph. Calling an operation computes nothing: it checks the shapes and appends a node."""

import sys
from typing import Any

import numpy as np

from ..errors import Error
from ..kv_cache import CacheLayer
from ..quant.tiles import Matrix
from . import nodes
from .nodes import Node, PerStep, Tensor


class Graph:
    """Each function of `backends/reference.py` is a method here, so `forward` runs on either.

    An output is named after its weight, as `layers.0.wq`, or after its operation, as `layers.0.rope_wq`.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def input(self, values: np.ndarray) -> Tensor:
        fits = values.ndim == 2 and values.size and values.dtype == np.float32 and values.flags.c_contiguous
        _check(fits, "an input must be a contiguous (tokens, width) array of float32")
        return self._record(nodes.Input(Tensor(values.shape[1]), values))

    def embed(self, table: Matrix, tokens: PerStep) -> Tensor:
        return self._record(nodes.Embed(Tensor(table.shape[1], name="embed"), table, tokens))

    def rmsnorm(self, x: Tensor, weight: np.ndarray, epsilon: float) -> Tensor:
        _check(x.width % len(weight) == 0, f"rmsnorm of width {x.width} with weights {weight.shape}")
        output = Tensor(x.width, x.wanted_only, getattr(weight, "name", ""))
        return self._record(nodes.Rmsnorm(output, x, weight, float(epsilon)))

    def matmul(self, x: Tensor, weight: Matrix, bias: np.ndarray | None = None) -> Tensor:
        _check(weight.shape[1] == x.width, f"matmul of width {x.width} with weights {weight.shape}")
        _check(bias is None or bias.shape == weight.shape[:1], f"the bias of weights {weight.shape}")
        output = Tensor(weight.shape[0], x.wanted_only, weight.name)
        return self._record(nodes.Matmul(output, x, weight, bias))

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        _check((a.width, a.wanted_only) == (b.width, b.wanted_only), "add needs two tensors of one shape")
        return self._record(nodes.Add(_like(b, "add_{}"), a, b))

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        _check((gate.width, gate.wanted_only) == (up.width, up.wanted_only), "the gate differs from `up`")
        return self._record(nodes.Swiglu(_like(gate, "swiglu"), gate, up))

    def rotations(self, frequencies: np.ndarray, magnitude: float, positions: PerStep) -> Tensor:
        earlier = sum(isinstance(node, nodes.Rotations) for node in self.nodes)
        output = Tensor(2 * len(frequencies), name=f"rotations{earlier or ''}")
        return self._record(nodes.Rotations(output, frequencies, float(magnitude), positions))

    def rope(self, x: Tensor, rotations: Tensor) -> Tensor:
        _check(x.width % rotations.width == 0, f"rope of width {x.width} in heads of {rotations.width}")
        _check(not x.wanted_only, "rope needs a row for every token")
        return self._record(nodes.Rope(_like(x, "rope_{}"), x, rotations))

    def attention(self, q: Tensor, k: Tensor, v: Tensor, cache: CacheLayer) -> Tensor:
        kv_width = cache.kv_heads * cache.head_size
        fits = k.width == v.width == kv_width and q.width % kv_width == 0
        _check(fits, f"attention of widths {q.width}, {k.width}, {v.width} over a cache of width {kv_width}")
        _check(not any(x.wanted_only for x in (q, k, v)), "attention needs a row for every token")
        return self._record(nodes.Attention(_like(q, "attention"), q, k, v, cache))

    def keep_wanted(self, x: Tensor, wanted: PerStep) -> Tensor:
        _check(not x.wanted_only, "keep_wanted needs a row for every token")
        return self._record(nodes.KeepWanted(Tensor(x.width, True, "keep_wanted"), x, wanted))

    def _record(self, node: Node) -> Tensor:
        caller = sys._getframe(2)
        node.name, node.origin = node.output.name, (caller.f_code, caller.f_lineno)
        node.layer = int(node.name.split(".")[1]) if node.name.startswith("layers.") else None
        self.nodes.append(node)
        return node.output


def _like(x: Tensor, name: str) -> Tensor:
    """A tensor of x's shape, named in x's layer. `{}` stands for x's own name in that layer."""
    layer, dot, own = x.name.rpartition(".")
    return Tensor(x.width, x.wanted_only, x.name and layer + dot + name.format(own))


def _check(fits: Any, problem: str) -> None:
    if not fits:
        raise Error(f"shapes do not fit: {problem}")
