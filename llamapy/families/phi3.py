"""Phi-3, Phi-4 and Phi-4-mini: RoPE may turn only the first part of each head. The files fuse matrices."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import Error
from ..graph.rope_scaling import exact_share
from ..model import Config, LayerConfig, RopeConfig
from .llama import Family, Names, Settings, without
from .mistral import Mistral

SHARE = "partial_rotary_factor"


@dataclass(frozen=True)
class Phi3Config(Config):
    rope_size: int = 2  # how many of a head's numbers are turned

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope_size % 2 or self.rope_size > self.head_size:
            raise Error(f"RoPE cannot turn {self.rope_size} numbers of a head of {self.head_size}")

    @property
    def rope(self) -> RopeConfig:
        return replace(super().rope, head_size=self.rope_size)


@dataclass(frozen=True)
class PartialRope(RopeConfig):
    """The rest of the head is turned by an angle of 0 and multiplied by 1."""

    rest: int = 0

    def frequencies(self) -> np.ndarray:
        return np.pad(super().frequencies(), (0, self.rest // 2))

    def magnitude(self) -> np.ndarray:
        return np.array([super().magnitude()] * self.head_size + [1] * self.rest, np.float32)


class Phi3(Mistral):
    name, extras, config_type = "phi3", "partial RoPE", Phi3Config
    tensor_names = Family.tensor_names | {
        "wq": Names("self_attn.qkv_proj.weight", "attn_qkv.weight", turned=True),
        "wk": Names("self_attn.qkv_proj.weight", "attn_qkv.weight", turned=True),
        "wv": Names("self_attn.qkv_proj.weight", "attn_qkv.weight"),
        "w1": Names("mlp.gate_up_proj.weight", "ffn_up.weight"),
        "w3": Names("mlp.gate_up_proj.weight", "ffn_up.weight"),
    }
    hf_class, hf_fixed = "Phi3ForCausalLM", without(Family.hf_fixed, SHARE)
    hf_defaults = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
    hf_defaults |= {"rms_norm_eps": 1e-5, "sliding_window": None, SHARE: 1.0}
    gguf_name, gguf_half_split, gguf_rope_tables = "phi3", True, ("longrope",)

    def layer_config(self, config: Phi3Config, index: int) -> LayerConfig:
        rope = PartialRope(**vars(config.rope), rest=config.head_size - config.rope_size)
        return replace(super().layer_config(config, index), rope=rope)

    def hf_rope(self, settings: Settings) -> Any:
        rope = {**super().hf_rope(settings)}
        older = rope.get("rope_type", rope.get("type")) in ("su", "yarn")  # names that LongRoPE has had
        return rope | {"rope_type": "longrope"} if older else rope

    def read_hf(self, settings: Settings) -> Settings:
        share = self.hf_rope(settings).get(SHARE, settings[SHARE])
        return super().read_hf(settings) | {"rope_size": int(settings["head_dim"] * share)}

    def write_hf(self, config: Any, settings: Settings) -> Settings:
        share = exact_share(config.rope_size, config.head_size)
        original = config.rope_scaling.original_length if config.rope_scaling else config.seq_len
        return super().write_hf(config, settings) | {
            SHARE: share,
            "original_max_position_embeddings": original,
        }

    def read_gguf(self, keys: Settings, tensors: Collection[str]) -> Settings:
        return {"rope_size": keys.get("rope.dimension_count", keys["attention.key_length"])}
