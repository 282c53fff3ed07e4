"""Gemma 3: five layers in six see only a short window, and each half of a layer norms its result too."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np

from ..errors import Error
from ..graph import Graph
from ..graph.nodes import Tensor
from ..model import Layer, LayerConfig, RopeConfig, RunState, TransformerWeights, classify, layer_rotations
from .llama import Family, Names, Settings, without
from .patterns import FULL, SLIDING, MixedWindows, WindowsConfig
from .qwen3 import Qwen3, Qwen3Layer


@dataclass(frozen=True)
class GemmaConfig(WindowsConfig):
    sliding_rope_theta: float = 10000.0  # the other RoPE settings are for the full layers
    logit_cap: float | None = None


@dataclass(frozen=True)
class Gemma3Config(GemmaConfig):
    query_scalar: float = 256.0  # scores are divided by its square root, in place of the head size's


@dataclass
class Gemma3Layer(Qwen3Layer):
    post_attention_norm: Annotated[np.ndarray, "dim"]
    post_ffn_norm: Annotated[np.ndarray, "dim"]

    def forward(self, ops: Graph, x: Tensor, rotations: Tensor, cache: Any) -> Tensor:
        h = self.attention(ops, self.norm(ops, x, self.attention_norm), rotations, cache)
        x = ops.add(x, self.norm(ops, h, self.post_attention_norm))
        return ops.add(x, self.norm(ops, self.second_half(ops, x), self.post_ffn_norm))

    def qkv(self, ops: Graph, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (q, k, v), factor = (
            super().qkv(ops, h),
            (self.config.head_size / self.config.model.query_scalar) ** 0.5,
        )
        return q if factor == 1 else ops.scale(q, factor), k, v

    def second_half(self, ops: Graph, x: Tensor) -> Tensor:
        h = self.norm(ops, x, self.ffn_norm)
        return ops.matmul(ops.geglu(ops.matmul(h, self.w1), ops.matmul(h, self.w3)), self.w2)

    def norm(self, ops: Graph, x: Tensor, weight: np.ndarray) -> Tensor:
        return ops.rmsnorm(x, weight, self.config.norm_epsilon)


def forward(ops: Graph, config: GemmaConfig, weights: TransformerWeights, state: RunState) -> Tensor:
    x = ops.scale(ops.embed(weights.token_embedding, state.tokens), config.dim**0.5)
    rotations = layer_rotations(ops, weights.layers, state.positions)
    for layer, turns, cache in zip(weights.layers, rotations, state.kv_cache, strict=True):
        x = layer.forward(ops, x, turns, cache)
    return capped_logits(ops, config, weights, ops.keep_wanted(x, state.wanted))


def capped_logits(ops: Graph, config: GemmaConfig, weights: TransformerWeights, x: Tensor) -> Tensor:
    logits = classify(ops, config, weights, x)
    return ops.softcap(logits, config.logit_cap) if config.logit_cap else logits


class Gemma(MixedWindows):
    """What Gemma 3 and 4 have in common."""

    period = 6
    tensor_names = Qwen3.tensor_names | {
        "post_attention_norm": Names("post_attention_layernorm.weight", "post_attention_norm.weight"),
        "ffn_norm": Names("pre_feedforward_layernorm.weight", "ffn_norm.weight"),
        "post_ffn_norm": Names("post_feedforward_layernorm.weight", "post_ffw_norm.weight"),
    }
    hf_fields = Family.hf_fields | {"final_logit_softcapping": "logit_cap"}
    hf_fixed = without(Family.hf_fixed, "hidden_act") | {"hidden_activation": "gelu_pytorch_tanh"}
    # Multimodal checkpoints leave out whatever equals these.
    hf_defaults = {"hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "head_dim": 256}
    hf_defaults |= {"num_key_value_heads": 4, "max_position_embeddings": 131072, "rope_theta": 1e6}
    hf_defaults |= {"tie_word_embeddings": True, "final_logit_softcapping": None}
    gguf_fields = Family.gguf_fields | {"rope.freq_base_swa": "sliding_rope_theta"}
    gguf_defaults = MixedWindows.gguf_defaults | {"rope.freq_base_swa": 10000.0, "final_logit_softcapping": 0}
    gguf_defaults |= {"rope.freq_base": 1e6}
    gguf_half_split = True

    def layer_config(self, config: Any, index: int) -> LayerConfig:
        layer = super().layer_config(config, index)
        return (
            replace(layer, rope=RopeConfig(config.sliding_rope_theta, layer.head_size))
            if layer.window
            else layer
        )

    def hf_rope(self, settings: Settings) -> Any:
        return {
            **(settings.get("rope_parameters") or {}).get(FULL, {}),
            **(settings.get("rope_scaling") or {}),
        }

    def read_hf(self, settings: Settings) -> Settings:
        rope = (settings.get("rope_parameters") or {}).get(SLIDING, {})
        if rope.get("rope_type", "default") != "default":
            raise Error("RoPE scaling in sliding layers is not supported")
        if settings.get("use_bidirectional_attention") not in (None, False, "vision"):
            raise Error("use_bidirectional_attention is not supported: this model does not generate text")
        theta = rope.get("rope_theta", settings.get("rope_local_base_freq", 10000.0))
        return super().read_hf(settings) | {"sliding_rope_theta": theta}

    def read_gguf(self, keys: Settings, tensors: Any) -> Settings:
        return super().read_gguf(keys, tensors) | {"logit_cap": keys["final_logit_softcapping"] or None}

    def write_gguf(self, config: Any) -> Settings:
        return super().write_gguf(config) | {"final_logit_softcapping": float(config.logit_cap or 0)}


class Gemma3(Gemma):
    name, extras = "gemma3_text", "full layers beside the sliding ones, GELU and six norms a layer"
    config_type, forward = Gemma3Config, staticmethod(forward)
    hf_class, hf_norms_lack_one = "Gemma3ForCausalLM", True
    hf_fields = Gemma.hf_fields | {"query_pre_attn_scalar": "query_scalar"}
    hf_defaults = Gemma.hf_defaults | {"vocab_size": 262208, "num_hidden_layers": 26, "sliding_window": 4096}
    hf_defaults |= {"query_pre_attn_scalar": 256}
    gguf_name, gguf_rope_tables = "gemma3", ()

    def layer_type(self, config: Any, index: int) -> type[Layer]:
        return Gemma3Layer

    def write_hf(self, config: Any, settings: Settings) -> Settings:
        return super().write_hf(config, settings) | {"rope_local_base_freq": float(config.sliding_rope_theta)}

    def read_gguf(self, keys: Settings, tensors: Any) -> Settings:
        sizes = map(
            keys.get, ("block_count", "embedding_length", "attention.head_count", "attention.key_length")
        )
        return super().read_gguf(keys, tensors) | {"query_scalar": _usual_scalar(*sizes)}

    def write_gguf(self, config: Any) -> Settings:
        if config.query_scalar != _usual_scalar(
            config.n_layers, config.dim, config.n_heads, config.head_size
        ):
            raise Error(f"a query_pre_attn_scalar of {config.query_scalar:g}")
        return super().write_gguf(config) | self.gguf_period(config)


def _usual_scalar(layers: Any, dim: Any, heads: Any, head_size: Any) -> int:
    """GGUF has no key for it. Only the 27B model differs, and llama.cpp knows that by its depth."""
    return dim // heads if layers == 62 else head_size
