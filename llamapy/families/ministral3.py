"""Ministral 3: far into a text the queries grow, which keeps attention sharp among so many keys."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ..graph import Graph
from ..graph.nodes import Tensor
from ..model import Config, Layer, RunState, TransformerWeights, classify, layer_rotations
from .llama import Settings, without
from .mistral import Mistral

GROWTH, HF_PERIOD = "llama_4_scaling_beta", "original_max_position_embeddings"
GGUF_GROWTH, GGUF_PERIOD = "attention.temperature_scale", "rope.scaling.original_context_length"


@dataclass(frozen=True)
class Ministral3Config(Config):
    query_growth: float | None = None
    growth_period: int = 1  # in tokens: the original context


class Ministral3Layer(Layer):
    def attention(self, ops: Graph, h: Tensor, rotations: Any, cache: Any) -> Tensor:
        (q, k, v), (for_queries, for_keys) = self.qkv(ops, h), rotations
        return ops.matmul(ops.attention(ops.rope(q, for_queries), ops.rope(k, for_keys), v, cache), self.wo)


def forward(ops: Graph, config: Any, weights: TransformerWeights, state: RunState) -> Tensor:
    x = ops.embed(weights.token_embedding, state.tokens)
    for_queries = for_keys = layer_rotations(ops, weights.layers, state.positions)[0]
    if config.query_growth:  # RoPE multiplies by these, so this scales the queries of every layer
        for_queries = ops.scale_by_position(
            for_keys, config.query_growth, config.growth_period, state.positions
        )
    rotations: Any = for_queries, for_keys
    for layer, cache in zip(weights.layers, state.kv_cache, strict=True):
        x = layer.forward(ops, x, rotations, cache)
    return classify(ops, config, weights, ops.keep_wanted(x, state.wanted))


class Ministral3(Mistral):
    name, extras, config_type = "ministral3", "queries that grow with position", Ministral3Config
    forward = staticmethod(forward)
    hf_class = "Ministral3ForCausalLM"
    hf_defaults = {"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128}
    hf_defaults |= {"rms_norm_eps": 1e-5, "sliding_window": None}
    gguf_name, gguf_defaults, gguf_rope_tables = "mistral3", {GGUF_GROWTH: 0}, ()

    def layer_type(self, config: Config, index: int) -> type[Layer]:
        return Ministral3Layer

    def hf_rope(self, settings: Settings) -> Any:
        return without(super().hf_rope(settings), GROWTH, "max_position_embeddings")

    def read_hf(self, settings: Settings) -> Settings:
        rope = super().hf_rope(settings)
        return super().read_hf(settings) | {
            "query_growth": rope[GROWTH] or None,
            "growth_period": rope[HF_PERIOD],
        }

    def write_hf(self, config: Any, settings: Settings) -> Settings:
        rope = (settings["rope_scaling"] or {"rope_type": "default"}) | {"rope_theta": settings["rope_theta"]}
        rope |= {GROWTH: config.query_growth or 0.0, HF_PERIOD: config.growth_period}
        return without(super().write_hf(config, settings), "rope_scaling") | {"rope_parameters": rope}

    def read_gguf(self, keys: Settings, tensors: Collection[str]) -> Settings:
        period = keys.get(GGUF_PERIOD) or keys["context_length"]
        return {"query_growth": keys[GGUF_GROWTH] or None, "growth_period": period}

    def write_gguf(self, config: Ministral3Config) -> Settings:
        return {GGUF_GROWTH: float(config.query_growth or 0), GGUF_PERIOD: config.growth_period}
