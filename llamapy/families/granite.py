"""Granite: four constants scale the embeddings, the attention scores, each half's result and the logits."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ..graph import Graph
from ..graph.nodes import Tensor
from ..model import Config, Layer, RunState, TransformerWeights, classify, layer_rotations
from .llama import Family, Settings

GGUF_KEYS = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


@dataclass(frozen=True)
class GraniteConfig(Config):
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0  # in place of 1 / sqrt(head_size)
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0  # a divisor


class GraniteLayer(Layer):
    def forward(self, ops: Graph, x: Tensor, rotations: Tensor, cache: Any) -> Tensor:
        epsilon, share = self.config.norm_epsilon, self.config.model.residual_multiplier
        h = self.attention(ops, ops.rmsnorm(x, self.attention_norm, epsilon), rotations, cache)
        x = ops.add(x, ops.scale(h, share))
        h = self.feed_forward(ops, ops.rmsnorm(x, self.ffn_norm, epsilon))
        return ops.add(x, ops.scale(h, share))

    def qkv(self, ops: Graph, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = super().qkv(ops, h)  # `attention` will divide the scores by sqrt(head_size)
        return ops.scale(q, self.config.model.attention_multiplier * self.config.head_size**0.5), k, v


def forward(ops: Graph, config: GraniteConfig, weights: TransformerWeights, state: RunState) -> Tensor:
    x = ops.scale(ops.embed(weights.token_embedding, state.tokens), config.embedding_multiplier)
    rotations = layer_rotations(ops, weights.layers, state.positions)
    for layer, turns, cache in zip(weights.layers, rotations, state.kv_cache, strict=True):
        x = layer.forward(ops, x, turns, cache)
    logits = classify(ops, config, weights, ops.keep_wanted(x, state.wanted))
    return ops.scale(logits, 1 / config.logits_scaling)


class Granite(Family):
    name, extras, forward = "granite", "multipliers", staticmethod(forward)
    config_type: type[Any] = GraniteConfig
    hf_class, hf_fields = "GraniteForCausalLM", Family.hf_fields | {field: field for field in GGUF_KEYS}
    hf_defaults = Family.hf_defaults | dict.fromkeys(GGUF_KEYS, 1.0)
    gguf_name, gguf_defaults = "granite", dict.fromkeys(GGUF_KEYS.values(), 0)
    gguf_fixed = Family.gguf_fixed | {"rope.scaling.finetuned": True}  # false would mean no RoPE at all

    def layer_type(self, config: Config, index: int) -> type[Layer]:
        return GraniteLayer

    def read_gguf(self, keys: Settings, tensors: Collection[str]) -> Settings:
        usual = {"attention_multiplier": keys["attention.key_length"] ** -0.5}
        return {field: keys[key] or usual.get(field, 1.0) for field, key in GGUF_KEYS.items()}

    def write_gguf(self, config: GraniteConfig) -> Settings:
        return {key: float(getattr(config, field)) for field, key in GGUF_KEYS.items()}
