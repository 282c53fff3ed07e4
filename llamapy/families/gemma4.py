"""Gemma 4: Gemma 3 with wider heads in the full layers. Its models may also have experts, an embedding for
each layer, and layers that share a cache. `gemma4_layer.py` computes them."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ..errors import Error
from ..model import Layer, LayerConfig
from . import mixtral
from .gemma3 import Gemma
from .gemma4_layer import Gemma4Config, Gemma4Layer, Gemma4Weights, forward
from .llama import Names, Settings, without
from .patterns import FULL, SLIDING

FUSED = "experts.gate_up_proj"
EXPERTS = mixtral.expert_names("router.proj.weight", FUSED, FUSED, "experts.down_proj") | {
    "router_norm": Names("router.scale", "ffn_gate_inp.scale"),
    "expert_scales": Names("router.per_expert_scale", "ffn_down_exps.scale"),
    "experts_norm": Names("pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight"),
    "post_dense_norm": Names("post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight"),
    "post_experts_norm": Names("post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight"),
}
LAYER_INPUTS = {
    "layer_embedding": Names("model.embed_tokens_per_layer.weight", "per_layer_token_embd.weight"),
    "layer_projection": Names("model.per_layer_model_projection.weight", "per_layer_model_proj.weight"),
    "layer_input_norm": Names("model.per_layer_projection_norm.weight", "per_layer_proj_norm.weight"),
    "input_gate": Names("per_layer_input_gate.weight", "inp_gate.weight"),
    "input_projection": Names("per_layer_projection.weight", "proj.weight"),
    "post_input_norm": Names("post_per_layer_input_norm.weight", "post_norm.weight"),
}
# Fields that are None where the files have 0, with their keys in config.json and in GGUF.
OPTIONAL = {
    "shared_layers": ("num_kv_shared_layers", "attention.shared_kv_layers"),
    "layer_input_dim": ("hidden_size_per_layer_input", "embedding_length_per_layer_input"),
    "n_experts": ("num_experts", "expert_count"),
    "experts_per_token": ("top_k_experts", "expert_used_count"),
    "expert_dim": ("moe_intermediate_size", "expert_feed_forward_length"),
}
SLIDING_SIZES = "attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"
ROPES = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


class Gemma4(Gemma):
    name, extras = "gemma4_text", "full layers beside the sliding ones, GELU and seven norms a layer"
    config_type, weights_type, forward, input_scalers = Gemma4Config, Gemma4Weights, staticmethod(forward), {}
    tensor_names = Gemma.tensor_names | EXPERTS | LAYER_INPUTS
    tensor_names |= {"output_scale": Names("layer_scalar", "layer_output_scale.weight")}
    hf_class, hf_fixed = "Gemma4ForCausalLM", without(Gemma.hf_fixed, "partial_rotary_factor")
    hf_fields = Gemma.hf_fields | {"head_dim": "sliding_head_size", "num_key_value_heads": "sliding_kv_heads"}
    hf_fields |= {"attention_k_eq_v": "values_from_keys", "use_double_wide_mlp": "wide_shared_layers"}
    hf_defaults = Gemma.hf_defaults | {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512}
    hf_defaults |= {"global_head_dim": 512, "hidden_size_per_layer_input": 256, "rope_parameters": ROPES}
    hf_defaults |= {"attention_k_eq_v": False, "use_double_wide_mlp": False}
    gguf_name, gguf_fields = "gemma4", Gemma.gguf_fields | {SLIDING_SIZES[0]: "sliding_head_size"}
    gguf_fixed = without(Gemma.gguf_fixed, *mixtral.GGUF_FIELDS)
    gguf_defaults = Gemma.gguf_defaults | dict.fromkeys(
        [*SLIDING_SIZES, *(key for _, key in OPTIONAL.values())]
    )

    def layer_type(self, config: Any, index: int) -> type[Layer]:
        return Gemma4Layer

    def layer_config(self, config: Any, index: int) -> LayerConfig:
        layer = super().layer_config(config, index)
        if layer.window:
            size, rope = config.sliding_head_size, replace(layer.rope, head_size=config.sliding_head_size)
            q_dim, kv_dim = config.n_heads * size, config.sliding_kv_heads * size
            layer = replace(layer, q_dim=q_dim, kv_dim=kv_dim, head_size=size, rope=rope)
        wide = config.wide_shared_layers and index >= config.first_shared
        return replace(layer, hidden_dim=2 * layer.hidden_dim) if wide else layer

    def absent(self, config: Gemma4Config, index: int | None) -> Collection[str]:
        absent = [*(() if config.n_experts else EXPERTS), *(() if config.layer_input_dim else LAYER_INPUTS)]
        if index is not None and index >= config.first_shared:
            return [*absent, "wk", "wv", "k_norm"]
        return [*absent, "wv"] if config.values_from_keys and index in config.full_layers else absent

    def cache_owner(self, config: Gemma4Config, index: int) -> int:
        """The last layer of its kind that has keys of its own."""
        earlier = range(min(index + 1, config.first_shared))
        return max(other for other in earlier if config.slides(other) == config.slides(index))

    def read_hf(self, settings: Settings) -> Settings:
        fields, last = super().read_hf(settings), settings["num_hidden_layers"] - 1
        # transformers makes the last layer a full one, whatever the file says.
        fields["full_layers"] = full = tuple(sorted({*fields["full_layers"], last}))
        unused = () if settings.get("enable_moe_block") else ("n_experts", "experts_per_token", "expert_dim")
        fields |= {field: settings.get(key) or None for field, (key, _) in without(OPTIONAL, *unused).items()}
        own = {"head_dim": settings["global_head_dim"]}
        own["num_key_value_heads"] = settings["attention_k_eq_v"] and settings.get(
            "num_global_key_value_heads"
        )
        if "per_layer_config" in settings:
            listed = {int(index): x for index, x in (settings["per_layer_config"] or {}).items() if x}
            own = listed.get(last, {})
            if own.keys() - {"head_dim", "num_key_value_heads"} or listed != {i: own for i in full if own}:
                raise Error("per_layer_config may only give all full layers one size and number of heads")
        sizes = {"head_size": "head_dim", "n_kv_heads": "num_key_value_heads"}
        return fields | {field: own.get(key) or settings[key] for field, key in sizes.items()}

    def write_hf(self, config: Any, settings: Settings) -> Settings:
        full = (settings["rope_scaling"] or {"rope_type": "default"}) | {"rope_theta": settings["rope_theta"]}
        sliding = {"rope_type": "default", "rope_theta": float(config.sliding_rope_theta)}
        heads = {"head_dim": config.head_size, "num_key_value_heads": config.n_kv_heads}
        return without(super().write_hf(config, settings), "rope_scaling", "rope_theta") | {
            **{key: getattr(config, field) or 0 for field, (key, _) in OPTIONAL.items()},
            "enable_moe_block": bool(config.n_experts),
            "vocab_size_per_layer_input": config.vocab_size,
            "rope_parameters": {FULL: full, SLIDING: sliding},
            "per_layer_config": dict.fromkeys(config.full_layers, heads),
        }

    def read_gguf(self, keys: Settings, tensors: Any) -> Settings:
        fields, layers = super().read_gguf(keys, tensors), range(keys["block_count"])
        fields |= {field: keys[key] or None for field, (_, key) in OPTIONAL.items()}
        first_full, first_sliding = (
            min(fields["full_layers"]),
            min({*layers} - {*fields["full_layers"]}, default=0),
        )
        # These two may be lists. One entry for each kind of layer is enough, as every shape is checked later.
        listed = keys["attention.head_count_kv"], keys["feed_forward_length"]
        heads, widths = (x if isinstance(x, list) else [x] * len(layers) for x in listed)
        if {keys[key] or keys[SLIDING_SIZES[0]] for key in SLIDING_SIZES} != {keys[SLIDING_SIZES[0]]}:
            raise Error(f"{', '.join(SLIDING_SIZES)} are supported only if they are equal")
        return fields | {
            "n_kv_heads": heads[first_full],
            "sliding_kv_heads": heads[first_sliding],
            "hidden_dim": widths[0],
            "wide_shared_layers": widths[-1] != widths[0],
            "values_from_keys": f"blk.{first_full}.attn_v.weight" not in tensors,
        }

    def write_gguf(self, config: Any) -> Settings:
        if not config.rope_scaling or config.rope_scaling.kind != "proportional":
            raise Error("a Gemma 4 without proportional RoPE")
        layers = [self.layer_config(config, index) for index in range(config.n_layers)]
        return super().write_gguf(config) | {
            **{key: getattr(config, field) or 0 for field, (_, key) in OPTIONAL.items()},
            **dict.fromkeys(SLIDING_SIZES, config.sliding_head_size),
            "attention.head_count_kv": [layer.kv_dim // layer.head_size for layer in layers],
            "feed_forward_length": [layer.hidden_dim for layer in layers],
        }


class Gemma4Unified(Gemma4):
    name, hf_class = "gemma4_unified_text", "Gemma4UnifiedForCausalLM"
    hf_defaults = Gemma4.hf_defaults | {"hidden_size_per_layer_input": 0, "sliding_window": 1024}
    hf_defaults |= {"max_position_embeddings": 262144}
