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
        return self._record(
            nodes.Embed(Tensor(table.shape[1], name=self._numbered(nodes.Embed)), table, tokens)
        )

    def rmsnorm(self, x: Tensor, weight: np.ndarray, epsilon: float) -> Tensor:
        _check(x.width % len(weight) == 0, f"rmsnorm of width {x.width} with weights {weight.shape}")
        name = getattr(weight, "name", "")
        output = Tensor(x.width, x.wanted_only, name) if name else _like(x, "rmsnorm_{}")
        return self._record(nodes.Rmsnorm(output, x, weight, float(epsilon)))

    def matmul(self, x: Tensor, weight: Matrix, bias: np.ndarray | None = None) -> Tensor:
        _check(weight.shape[1:] == (x.width,), f"matmul of width {x.width} with weights {weight.shape}")
        _check(bias is None or bias.shape == weight.shape[:1], f"the bias of weights {weight.shape}")
        output = Tensor(weight.shape[0], x.wanted_only, weight.name)
        return self._record(nodes.Matmul(output, x, weight, bias))

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        _check_alike(a, b)
        return self._record(nodes.Add(_like(b, "add_{}"), a, b))

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        _check_alike(gate, up)
        return self._record(nodes.Swiglu(_like(gate, "swiglu"), gate, up))

    def rotations(self, frequencies: np.ndarray, magnitude: float | np.ndarray, positions: PerStep) -> Tensor:
        output = Tensor(2 * len(frequencies), name=self._numbered(nodes.Rotations))
        return self._record(nodes.Rotations(output, frequencies, _floats(magnitude, output.width), positions))

    def rope(self, x: Tensor, rotations: Tensor) -> Tensor:
        _check(x.width % rotations.width == 0, f"rope of width {x.width} in heads of {rotations.width}")
        _check(not x.wanted_only, "rope needs a row for every token")
        return self._record(nodes.Rope(_like(x, "rope_{}"), x, rotations))

    def attention(self, q: Tensor, k: Tensor, v: Tensor, cache: CacheLayer) -> Tensor:
        _check_attention(cache, q, k, v)
        return self._record(nodes.Attention(_like(q, "attention"), q, cache, k, v))

    def keep_wanted(self, x: Tensor, wanted: PerStep) -> Tensor:
        _check(not x.wanted_only, "keep_wanted needs a row for every token")
        return self._record(nodes.KeepWanted(Tensor(x.width, True, "keep_wanted"), x, wanted))

    # LLaMA has none of the rest, which `backends/reference_extended.py` defines.

    def scale(self, x: Tensor, factor: float | np.ndarray) -> Tensor:
        factors = factor if isinstance(factor, np.ndarray) else _floats(factor, 1)
        _check(factors.shape == (1,), "scale takes one number")
        return self._record(nodes.Scale(_like(x, "scale_{}"), x, factors))

    def scale_by_position(self, x: Tensor, strength: float, period: int, positions: PerStep) -> Tensor:
        _check(period > 0 and not x.wanted_only, "scale_by_position needs a period, and every token's row")
        return self._record(
            nodes.ScaleByPosition(_like(x, "scale_{}"), x, float(strength), period, positions)
        )

    def softcap(self, x: Tensor, cap: float) -> Tensor:
        return self._record(nodes.Softcap(_like(x, "softcap"), x, float(cap)))

    def geglu(self, gate: Tensor, up: Tensor) -> Tensor:
        _check_alike(gate, up)
        return self._record(nodes.Geglu(_like(gate, "geglu_{}"), gate, up))

    def clamped_swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        _check_alike(gate, up)
        return self._record(nodes.ClampedSwiglu(_like(gate, "clamped_swiglu"), gate, up))

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        _check(0 <= start < stop <= x.width, f"columns {start} to {stop} of {x.width}")
        output = Tensor(stop - start, x.wanted_only, f"columns_{start}")
        return self._record(nodes.Columns(output, x, start, stop))

    def unpair(self, x: Tensor, head_size: int) -> Tensor:
        _check(head_size > 0 == head_size % 2 == x.width % head_size, f"heads of {head_size} in {x.width}")
        return self._record(nodes.Unpair(_like(x, "unpair_{}"), x, head_size))

    def sink_attention(self, q: Tensor, k: Tensor, v: Tensor, cache: CacheLayer, sinks: np.ndarray) -> Tensor:
        _check_attention(cache, q, k, v)
        _check(sinks.shape == (q.width // cache.head_size,), "each head needs one sink")
        return self._record(nodes.SinkAttention(_like(q, "attention"), q, cache, k, v, sinks))

    def shared_attention(self, q: Tensor, cache: CacheLayer) -> Tensor:
        _check_attention(cache, q)
        filled = any(isinstance(node, nodes.Attention) and node.cache == cache for node in self.nodes)
        _check(filled, "shared attention needs a cache that an earlier attention fills")
        return self._record(nodes.SharedAttention(_like(q, "attention"), q, cache))

    def route(self, logits: Tensor, count: int, normalize: bool = True, scales: Any = None) -> Tensor:
        _check(0 < count <= logits.width, f"a choice of {count} among {logits.width} experts")
        _check(scales is None or scales.shape == (logits.width,), "each expert needs one scale")
        output = _like(logits, "route", 2 * count)
        return self._record(nodes.Route(output, logits, count, bool(normalize), scales))

    def experts(
        self,
        x: Tensor,
        routes: Tensor,
        w1: Matrix,
        w3: Matrix,
        w2: Matrix,
        gate: str = "swiglu",
        b1: np.ndarray | None = None,
        b3: np.ndarray | None = None,
        b2: np.ndarray | None = None,
    ) -> Tensor:
        route = next((node for node in reversed(self.nodes) if node.output is routes), None)
        count = route.logits.width if isinstance(route, nodes.Route) else 0
        fits = w1.shape == w3.shape == (count, w2.shape[-1], x.width) and w2.shape[:-1] == (count, x.width)
        _check(fits and x.wanted_only == routes.wanted_only, f"{count} experts of weights {w1.shape}")
        for bias, (_, outputs, _) in (b1, w1.shape), (b3, w3.shape), (b2, w2.shape):
            _check(bias is None or bias.shape == (count * outputs,), "the experts' biases")
        output = _like(routes, "experts", x.width)
        return self._record(nodes.Experts(output, x, routes, w1, w3, w2, gate, b1, b3, b2))

    def _record(self, node: Node) -> Tensor:
        caller = sys._getframe(2)
        node.name, node.origin = node.output.name, (caller.f_code, caller.f_lineno)
        node.layer = int(node.name.split(".")[1]) if node.name.startswith("layers.") else None
        self.nodes.append(node)
        return node.output

    def _numbered(self, kind: type[Node]) -> str:
        earlier = sum(isinstance(node, kind) for node in self.nodes)
        return f"{kind.operation}{earlier or ''}"


def _like(x: Tensor, name: str, width: int = 0) -> Tensor:
    """A tensor of x's shape, named in x's layer. `{}` stands for x's own name in that layer."""
    layer, dot, own = x.name.rpartition(".")
    return Tensor(width or x.width, x.wanted_only, x.name and layer + dot + name.format(own))


def _floats(numbers: float | np.ndarray, count: int) -> np.ndarray:
    return np.full(count, numbers, np.float32)


def _check_alike(a: Tensor, b: Tensor) -> None:
    _check((a.width, a.wanted_only) == (b.width, b.wanted_only), "these two tensors must have one shape")


def _check_attention(cache: CacheLayer, q: Tensor, *kv: Tensor) -> None:
    kv_width, widths = cache.kv_heads * cache.head_size, ", ".join(str(x.width) for x in (q, *kv))
    fits = all(x.width == kv_width for x in kv) and q.width % kv_width == 0
    _check(fits, f"attention of widths {widths} over a cache of width {kv_width}")
    _check(not any(x.wanted_only for x in (q, *kv)), "attention needs a row for every token")


def _check(fits: Any, problem: str) -> None:
    if not fits:
        raise Error(f"shapes do not fit: {problem}")
