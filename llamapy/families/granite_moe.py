"""Granite MoE: Granite's multipliers, and Mixtral's experts."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ..model import Config, Layer
from . import mixtral
from .granite import Granite, GraniteConfig, GraniteLayer


@dataclass(frozen=True)
class GraniteMoeConfig(GraniteConfig, mixtral.ExpertsConfig):
    pass


class GraniteMoeLayer(mixtral.ExpertsLayer, GraniteLayer):
    pass


class GraniteMoe(Granite):
    name, extras, config_type = "granitemoe", "multipliers and experts", GraniteMoeConfig
    tensor_names = Granite.tensor_names | mixtral.expert_names(
        "block_sparse_moe.router.layer.weight|block_sparse_moe.router.weight",
        "block_sparse_moe.input_linear.weight|block_sparse_moe.experts.gate_up_proj",
        "block_sparse_moe.input_linear.weight|block_sparse_moe.experts.gate_up_proj",
        "block_sparse_moe.output_linear.weight|block_sparse_moe.experts.down_proj",
    )
    hf_class, hf_fields = "GraniteMoeForCausalLM", Granite.hf_fields | mixtral.HF_FIELDS
    gguf_name, gguf_fields = "granitemoe", Granite.gguf_fields | mixtral.GGUF_FIELDS

    def layer_type(self, config: Config, index: int) -> type[Layer]:
        return GraniteMoeLayer

    def absent(self, config: Any, index: int | None) -> Collection[str]:
        return mixtral.DENSE
