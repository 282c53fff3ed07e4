"""Qwen3: each head of the queries and keys is normed before RoPE."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from ..errors import Error
from ..graph import Graph
from ..graph.nodes import Tensor
from ..model import Config, Layer
from .llama import Names, Settings
from .qwen2 import Qwen2, Qwen2Layer


@dataclass
class Qwen3Layer(Layer):
    q_norm: Annotated[np.ndarray, "head_size"]
    k_norm: Annotated[np.ndarray, "head_size"]

    def qkv(self, ops: Graph, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (q, k, v), epsilon = super().qkv(ops, h), self.config.norm_epsilon
        return ops.rmsnorm(q, self.q_norm, epsilon), ops.rmsnorm(k, self.k_norm, epsilon), v


@dataclass
class BiasedQwen3Layer(Qwen3Layer, Qwen2Layer):
    """A GGUF file may have Qwen2's biases as well."""


class Qwen3(Qwen2):
    name, extras, fixed = "qwen3", "q and k norms", {"qk_norm": True}
    tensor_names = Qwen2.tensor_names | {
        "q_norm": Names("self_attn.q_norm.weight", "attn_q_norm.weight", turned=True),
        "k_norm": Names("self_attn.k_norm.weight", "attn_k_norm.weight", turned=True),
    }
    hf_class, hf_defaults, gguf_name = "Qwen3ForCausalLM", Qwen2.hf_defaults | {"head_dim": 128}, "qwen3"
    gguf_rope_tables = ()

    def layer_type(self, config: Config, index: int) -> type[Layer]:
        return BiasedQwen3Layer if config.qkv_bias else Qwen3Layer

    def write_hf(self, config: Config, settings: Settings) -> Settings:
        if config.qkv_bias:
            raise Error("q and k norms together with biases")
        return super().write_hf(config, settings)

    def written_to_gguf_as(self, config: Config, has_rope_table: bool) -> str:
        return self.name
