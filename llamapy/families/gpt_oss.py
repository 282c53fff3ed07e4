"""gpt-oss: experts, biases everywhere, a window in every other layer, and attention with sinks."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from ..graph import Graph
from ..graph.nodes import Tensor
from ..model import Layer
from . import mixtral
from .llama import Family, Names, Settings
from .patterns import MixedWindows, WindowsConfig
from .qwen2 import Qwen2, Qwen2Layer

GATE_AND_UP = "mlp.experts.gate_up_proj"
YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@dataclass(frozen=True)
class GptOssConfig(WindowsConfig, mixtral.ExpertsConfig):
    pass


@dataclass
class GptOssLayer(mixtral.ExpertsLayer, Qwen2Layer):
    sinks: Annotated[np.ndarray, "n_heads"]
    bo: Annotated[np.ndarray, "dim"]
    router_bias: Annotated[np.ndarray, "n_experts"]
    expert_b1: Annotated[np.ndarray, "n_experts", "hidden_dim"]
    expert_b3: Annotated[np.ndarray, "n_experts", "hidden_dim"]
    expert_b2: Annotated[np.ndarray, "n_experts", "dim"]

    def attention(self, ops: Graph, h: Tensor, rotations: Tensor, cache: Any) -> Tensor:
        q, k, v = self.qkv(ops, h)
        h = ops.sink_attention(ops.rope(q, rotations), ops.rope(k, rotations), v, cache, self.sinks)
        return ops.matmul(h, self.wo, self.bo)

    def feed_forward(self, ops: Graph, h: Tensor) -> Tensor:
        routes = ops.route(ops.matmul(h, self.router, self.router_bias), self.config.model.experts_per_token)
        weights = self.expert_w1, self.expert_w3, self.expert_w2
        return ops.experts(
            h, routes, *weights, "clamped_swiglu", self.expert_b1, self.expert_b3, self.expert_b2
        )


class GptOss(MixedWindows):
    name, extras = "gpt_oss", "full layers beside the sliding ones, sinks, biases and experts"
    period, fixed, config_type = 2, {"qkv_bias": True}, GptOssConfig
    input_scalers = Qwen2.input_scalers
    tensor_names = Qwen2.tensor_names | {
        "sinks": Names("self_attn.sinks", "attn_sinks.weight"),
        "bo": Names("self_attn.o_proj.bias", "attn_output.bias"),
        "ffn_norm": Names("post_attention_layernorm.weight", "post_attention_norm.weight"),
        **mixtral.expert_names("mlp.router.weight", GATE_AND_UP, GATE_AND_UP, "mlp.experts.down_proj"),
        "router_bias": Names("mlp.router.bias", "ffn_gate_inp.bias"),
        "expert_b1": Names(f"{GATE_AND_UP}_bias", "ffn_gate_exps.bias", by_expert=True),
        "expert_b3": Names(f"{GATE_AND_UP}_bias", "ffn_up_exps.bias", by_expert=True),
        "expert_b2": Names("mlp.experts.down_proj_bias", "ffn_down_exps.bias", by_expert=True),
    }
    hf_class, hf_fields, hf_interleaves_experts = (
        "GptOssForCausalLM",
        Family.hf_fields | mixtral.HF_FIELDS,
        True,
    )
    hf_fixed = Family.hf_fixed | {"attention_bias": True, "swiglu_limit": 7.0, "swiglu_alpha": 1.702}
    hf_defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64}
    hf_defaults |= {
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": YARN,
    }
    gguf_name, gguf_half_split, gguf_rope_tables = "gpt-oss", True, ()
    gguf_fields = Family.gguf_fields | mixtral.GGUF_FIELDS | {"expert_feed_forward_length": "hidden_dim"}
    # The files leave this setting out. llama.cpp then truncates, unlike the model's makers.
    gguf_defaults = MixedWindows.gguf_defaults | {"rope.scaling.yarn_truncate": False}

    def layer_type(self, config: Any, index: int) -> type[Layer]:
        return GptOssLayer

    def absent(self, config: Any, index: int | None) -> Collection[str]:
        return mixtral.DENSE

    def write_gguf(self, config: Any) -> Settings:
        return self.gguf_period(config)
