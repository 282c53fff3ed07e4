"""Qwen3 MoE: Qwen3 with experts. Some layers may stay dense."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from ..errors import Error
from ..graph import Graph
from ..graph.nodes import Tensor
from ..model import Layer, LayerConfig
from . import mixtral
from .llama import Family, Settings
from .patterns import every
from .qwen3 import Qwen3, Qwen3Layer


@dataclass(frozen=True)
class Qwen3MoeConfig(mixtral.ExpertsConfig):
    expert_dim: int = 1  # an expert's `hidden_dim`
    normalize_routes: bool = True  # the chosen experts' weights sum to 1
    dense_layers: tuple[int, ...] = ()


@dataclass
class Qwen3MoeLayer(mixtral.ExpertsLayer, Qwen3Layer):
    def routes(self, ops: Graph, h: Tensor) -> Tensor:
        model = self.config.model
        return ops.route(ops.matmul(h, self.router), model.experts_per_token, model.normalize_routes)


class Qwen3Moe(Qwen3):
    name, extras = "qwen3_moe", "q and k norms and experts"
    config_type = Qwen3MoeConfig
    tensor_names = Qwen3.tensor_names | mixtral.expert_names(
        "mlp.gate.weight",
        "mlp.experts.*.gate_proj.weight|mlp.experts.gate_up_proj",
        "mlp.experts.*.up_proj.weight|mlp.experts.gate_up_proj",
        "mlp.experts.*.down_proj.weight|mlp.experts.down_proj",
    )
    hf_class = "Qwen3MoeForCausalLM"
    hf_fields = Family.hf_fields | {"num_experts": "n_experts", "num_experts_per_tok": "experts_per_token"}
    hf_fields |= {"moe_intermediate_size": "expert_dim", "norm_topk_prob": "normalize_routes"}
    hf_defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096}
    hf_defaults |= {"norm_topk_prob": False, "decoder_sparse_step": 1}
    gguf_name = "qwen3moe"
    gguf_fields = Family.gguf_fields | mixtral.GGUF_FIELDS | {"expert_feed_forward_length": "expert_dim"}

    def layer_type(self, config: Any, index: int) -> type[Layer]:
        return Qwen3Layer if index in config.dense_layers else Qwen3MoeLayer

    def layer_config(self, config: Qwen3MoeConfig, index: int) -> LayerConfig:
        layer = super().layer_config(config, index)
        return layer if index in config.dense_layers else replace(layer, hidden_dim=config.expert_dim)

    def absent(self, config: Qwen3MoeConfig, index: int | None) -> Collection[str]:
        return () if index in config.dense_layers else mixtral.DENSE

    def read_hf(self, settings: Settings) -> Settings:
        layers = settings["num_hidden_layers"]
        sparse = {*every(settings["decoder_sparse_step"], layers)} - {
            *(settings.get("mlp_only_layers") or ())
        }
        return {
            "n_experts": settings.get("num_local_experts") or settings["num_experts"],
            "dense_layers": tuple(index for index in range(layers) if index not in sparse),
            "sliding_window": settings["sliding_window"] if settings.get("use_sliding_window") else None,
        }

    def write_hf(self, config: Any, settings: Settings) -> Settings:
        return super().write_hf(config, settings) | {"mlp_only_layers": config.dense_layers}

    def write_gguf(self, config: Qwen3MoeConfig) -> Settings:
        if config.dense_layers or not config.normalize_routes:
            raise Error("a Qwen3 MoE with dense layers, or without norm_topk_prob")
        return {}
