"""What Gemma 4 computes. `gemma4.py` has its record, and says which of these weights a layer has."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from ..errors import Error
from ..graph import Graph
from ..graph.nodes import Tensor
from ..model import RunState, TransformerWeights, layer_rotations
from ..quant.tiles import Matrix
from .gemma3 import Gemma3Layer, GemmaConfig, capped_logits
from .mixtral import check_choice


@dataclass(frozen=True)
class Gemma4Config(GemmaConfig):
    sliding_head_size: int = 2  # `head_size` and `n_kv_heads` are the full layers'
    sliding_kv_heads: int = 1
    values_from_keys: bool = False  # full layers have no `wv`
    shared_layers: int | None = None  # so many of the last layers read an earlier layer's cache
    wide_shared_layers: bool = False  # those have twice the `hidden_dim`
    layer_input_dim: int | None = None  # of the embedding that each layer has for a token
    n_experts: int | None = None
    experts_per_token: int | None = None
    expert_dim: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sliding_head_size % 2 or self.n_heads % self.sliding_kv_heads:
            raise Error("the sliding layers' heads must be of an even size, and fit the query heads")
        if len({bool(self.n_experts), bool(self.experts_per_token), bool(self.expert_dim)}) > 1:
            raise Error("experts need their number, their width, and the number that a token chooses")
        check_choice(self.experts_per_token or 0, self.n_experts or 0)
        if {*map(self.slides, range(self.first_shared))} != {*map(self.slides, range(self.n_layers))}:
            raise Error("a layer that shares a cache has no earlier layer of its kind")

    @property
    def first_shared(self) -> int:
        return self.n_layers - (self.shared_layers or 0)

    @property
    def layer_inputs_dim(self) -> int:
        return self.n_layers * (self.layer_input_dim or 0)


@dataclass
class Gemma4Layer(Gemma3Layer):
    router_norm: Annotated[np.ndarray, "dim"]
    router: Annotated[Matrix, "n_experts", "dim"]
    expert_scales: Annotated[np.ndarray, "n_experts"]
    experts_norm: Annotated[np.ndarray, "dim"]
    expert_w1: Annotated[Matrix, "n_experts", "expert_dim", "dim"]
    expert_w3: Annotated[Matrix, "n_experts", "expert_dim", "dim"]
    expert_w2: Annotated[Matrix, "n_experts", "dim", "expert_dim"]
    post_dense_norm: Annotated[np.ndarray, "dim"]
    post_experts_norm: Annotated[np.ndarray, "dim"]
    input_gate: Annotated[Matrix, "layer_input_dim", "dim"]
    input_projection: Annotated[Matrix, "dim", "layer_input_dim"]
    post_input_norm: Annotated[np.ndarray, "dim"]
    output_scale: Annotated[np.ndarray, 1]

    def attention(self, ops: Graph, h: Tensor, rotations: Tensor, cache: Any) -> Tensor:
        size, ones = self.config.head_size, np.ones(self.config.head_size, np.float32)
        q = self.norm(ops, ops.matmul(h, self.wq), self.q_norm)
        q = ops.rope(ops.scale(q, size**0.5), rotations)  # Gemma 4 does not want its scores divided by this
        if self.wk is None:
            return ops.matmul(ops.shared_attention(q, cache), self.wo)
        k = ops.matmul(h, self.wk)
        v = ops.unpair(k, size) if self.wv is None else ops.matmul(h, self.wv)
        k, v = ops.rope(self.norm(ops, k, self.k_norm), rotations), self.norm(ops, v, ones)
        return ops.matmul(ops.attention(q, k, v, cache), self.wo)

    def second_half(self, ops: Graph, x: Tensor) -> Tensor:
        """With experts, every token also goes through the dense network."""
        dense, model = super().second_half(ops, x), self.config.model
        if self.router is None:
            return dense
        logits = ops.scale(ops.matmul(self.norm(ops, x, self.router_norm), self.router), model.dim**-0.5)
        routes = ops.route(logits, model.experts_per_token, True, self.expert_scales)
        h = self.norm(ops, x, self.experts_norm)
        h = ops.experts(h, routes, self.expert_w1, self.expert_w3, self.expert_w2, "geglu")
        return ops.add(self.norm(ops, dense, self.post_dense_norm), self.norm(ops, h, self.post_experts_norm))

    def finish(self, ops: Graph, x: Tensor, own_input: Tensor | None) -> Tensor:
        if own_input is not None:
            h = ops.matmul(ops.geglu(ops.matmul(x, self.input_gate), own_input), self.input_projection)
            x = ops.add(x, self.norm(ops, h, self.post_input_norm))
        return ops.scale(x, self.output_scale)


@dataclass
class Gemma4Weights(TransformerWeights):
    layers: list[Any]
    layer_embedding: Annotated[Matrix, "vocab_size", "layer_inputs_dim"]
    layer_projection: Annotated[Matrix, "layer_inputs_dim", "dim"]
    layer_input_norm: Annotated[np.ndarray, "layer_input_dim"]


def layer_inputs(
    ops: Graph, config: Gemma4Config, weights: Gemma4Weights, x: Tensor, tokens: Any
) -> list[Any]:
    """The E-series gives each layer an embedding of its own. A token reads only one row of their table."""
    if not (width := config.layer_input_dim):
        return [None] * config.n_layers
    projected = ops.scale(ops.matmul(x, weights.layer_projection), config.dim**-0.5)
    projected = ops.rmsnorm(projected, weights.layer_input_norm, config.norm_epsilon)
    both = ops.add(ops.scale(ops.embed(weights.layer_embedding, tokens), width**0.5), projected)
    both = ops.scale(both, 0.5**0.5)  # (tokens, n_layers * width)
    return [ops.columns(both, start, start + width) for start in range(0, config.layer_inputs_dim, width)]


def forward(ops: Graph, config: Gemma4Config, weights: Gemma4Weights, state: RunState) -> Tensor:
    x = ops.scale(ops.embed(weights.token_embedding, state.tokens), config.dim**0.5)
    inputs = layer_inputs(ops, config, weights, x, state.tokens)
    rotations = layer_rotations(ops, weights.layers, state.positions)
    for layer, turns, cache, own in zip(weights.layers, rotations, state.kv_cache, inputs, strict=True):
        x = layer.finish(ops, layer.forward(ops, x, turns, cache), own)
    return capped_logits(ops, config, weights, ops.keep_wanted(x, state.wanted))
