"""Mixtral: a layer has many small feed-forward networks, its experts. A router picks a few for each token.

The other families with experts build on this one.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any

from ..errors import Error
from ..graph import Graph
from ..graph.nodes import Tensor
from ..model import Config, Layer
from ..quant.tiles import Matrix
from .llama import Family, Names
from .mistral import Mistral

DENSE = "w1", "w3", "w2"
HF_FIELDS = {"num_local_experts": "n_experts", "num_experts_per_tok": "experts_per_token"}
GGUF_FIELDS = {"expert_count": "n_experts", "expert_used_count": "experts_per_token"}


def expert_names(router: str, w1: str, w3: str, w2: str) -> dict[str, Names]:
    """From their names in the family's Hugging Face files."""
    return {
        "router": Names(router, "ffn_gate_inp.weight"),
        "expert_w1": Names(w1, "ffn_gate_exps.weight|ffn_gate_up_exps.weight|ffn_gate.*.weight"),
        "expert_w3": Names(w3, "ffn_up_exps.weight|ffn_gate_up_exps.weight|ffn_up.*.weight"),
        "expert_w2": Names(w2, "ffn_down_exps.weight|ffn_down.*.weight"),
    }


@dataclass(frozen=True)
class ExpertsConfig(Config):
    n_experts: int = 1
    experts_per_token: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self.experts_per_token, self.n_experts)


def check_choice(per_token: int, experts: int) -> None:
    if per_token > experts:
        raise Error(f"a token cannot choose {per_token} of {experts} experts")


@dataclass
class ExpertsLayer(Layer):
    router: Annotated[Matrix, "n_experts", "dim"]
    expert_w1: Annotated[Matrix, "n_experts", "hidden_dim", "dim"]
    expert_w3: Annotated[Matrix, "n_experts", "hidden_dim", "dim"]
    expert_w2: Annotated[Matrix, "n_experts", "dim", "hidden_dim"]

    def feed_forward(self, ops: Graph, h: Tensor) -> Tensor:
        return ops.experts(h, self.routes(ops, h), self.expert_w1, self.expert_w3, self.expert_w2)

    def routes(self, ops: Graph, h: Tensor) -> Tensor:
        return ops.route(ops.matmul(h, self.router), self.config.model.experts_per_token)


class Mixtral(Mistral):
    name, extras, config_type = "mixtral", "experts", ExpertsConfig
    tensor_names = Family.tensor_names | expert_names(
        "block_sparse_moe.gate.weight|mlp.gate.weight",
        "block_sparse_moe.experts.*.w1.weight|mlp.experts.gate_up_proj",
        "block_sparse_moe.experts.*.w3.weight|mlp.experts.gate_up_proj",
        "block_sparse_moe.experts.*.w2.weight|mlp.experts.down_proj",
    )
    hf_class, hf_fields = "MixtralForCausalLM", Family.hf_fields | HF_FIELDS
    hf_defaults = Mistral.hf_defaults | {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    gguf_mark, gguf_fields = "expert_count", Family.gguf_fields | GGUF_FIELDS

    def layer_type(self, config: Config, index: int) -> type[Layer]:
        return ExpertsLayer

    def absent(self, config: Any, index: int | None) -> Collection[str]:
        return DENSE
