"""Qwen2 and Qwen2.5: the queries, keys and values have biases."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from ..graph import Graph
from ..graph.nodes import Tensor
from ..model import Config, Layer
from .llama import Family, Names, Settings, check_alike


@dataclass
class Qwen2Layer(Layer):
    bq: Annotated[np.ndarray, "q_dim"]
    bk: Annotated[np.ndarray, "kv_dim"]
    bv: Annotated[np.ndarray, "kv_dim"]

    def qkv(self, ops: Graph, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q = ops.matmul(h, self.wq, self.bq)
        return q, ops.matmul(h, self.wk, self.bk), ops.matmul(h, self.wv, self.bv)


class Qwen2(Family):
    name, extras, fixed = "qwen2", "q, k and v biases", {"qkv_bias": True}
    tensor_names = Family.tensor_names | {
        "bq": Names("self_attn.q_proj.bias", "attn_q.bias", turned=True),
        "bk": Names("self_attn.k_proj.bias", "attn_k.bias", turned=True),
        "bv": Names("self_attn.v_proj.bias", "attn_v.bias"),
    }
    input_scalers = Family.input_scalers | {"wo": ["wv", "bv"]}
    hf_class, gguf_name, gguf_half_split = "Qwen2ForCausalLM", "qwen2", True
    hf_defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}

    def layer_type(self, config: Config, index: int) -> type[Layer]:
        return Qwen2Layer

    def read_hf(self, settings: Settings) -> Settings:
        window = settings["sliding_window"] if settings.get("use_sliding_window") else None
        first = settings.get("max_window_layers", 28)  # the layers from this one on slide
        layer_types = set(settings.get("layer_types") or []) or {
            "sliding_attention" if window and index >= first else "full_attention"
            for index in (0, settings["num_hidden_layers"] - 1)
        }
        check_alike(layer_types)
        return {"sliding_window": window if "sliding_attention" in layer_types else None}

    def write_hf(self, config: Config, settings: Settings) -> Settings:
        window = config.sliding_window
        return settings | {
            "sliding_window": window,
            "use_sliding_window": bool(window),
            "max_window_layers": 0,
        }

    def written_to_gguf_as(self, config: Config, has_rope_table: bool) -> str:
        """llama.cpp's `llama` takes biases too, and unlike its `qwen2`, a RoPE table and any head size."""
        return "llama" if has_rope_table or config.n_heads * config.head_size != config.dim else "qwen2"
