"""SmolLM3: every fourth layer has no RoPE, so it finds a token equally well at any distance."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from ..errors import Error
from ..model import Config, LayerConfig, RopeConfig
from .llama import Family, Settings
from .patterns import every

PERIOD = 4  # llama.cpp took this for granted until it got the key below
PATTERN = "attention.rope_pattern"


@dataclass(frozen=True)
class SmolLM3Config(Config):
    layers_without_rope: tuple[int, ...] = ()


class NoRope(RopeConfig):
    def frequencies(self) -> np.ndarray:
        return np.zeros(self.head_size // 2, np.float32)


class SmolLM3(Family):
    name, extras, config_type = "smollm3", "layers without RoPE", SmolLM3Config
    hf_class, hf_fixed = "SmolLM3ForCausalLM", Family.hf_fixed | {"use_sliding_window": False}
    hf_defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6}
    hf_defaults |= {"tie_word_embeddings": True, "no_rope_layer_interval": PERIOD}
    gguf_name, gguf_defaults, gguf_rope_tables = "smollm3", {PATTERN: None}, ()

    def layer_config(self, config: SmolLM3Config, index: int) -> LayerConfig:
        layer, still = super().layer_config(config, index), NoRope(config.rope_theta, config.head_size)
        return replace(layer, rope=still) if index in config.layers_without_rope else layer

    def read_hf(self, settings: Settings) -> Settings:
        if set(settings.get("layer_types") or []) - {"full_attention"}:
            raise Error("layer_types: sliding layers are not supported with model_type 'smollm3'")
        turns, period = settings.get("no_rope_layers"), settings["no_rope_layer_interval"]
        return _without_rope(turns, period, settings["num_hidden_layers"])

    def write_hf(self, config: SmolLM3Config, settings: Settings) -> Settings:
        turns = [int(index not in config.layers_without_rope) for index in range(config.n_layers)]
        return settings | {"no_rope_layers": turns}

    def read_gguf(self, keys: Settings, tensors: Collection[str]) -> Settings:
        return _without_rope(keys[PATTERN], PERIOD, keys["block_count"])

    def write_gguf(self, config: SmolLM3Config) -> Settings:
        if config.layers_without_rope != every(PERIOD, config.n_layers):
            raise Error("layers without RoPE other than every fourth")
        return {}


def _without_rope(turns: list[int] | None, period: int, layers: int) -> Settings:
    """In the files' lists, even in `no_rope_layers`, 1 means that a layer has RoPE."""
    still = (
        every(period, layers) if turns is None else tuple(i for i, on in enumerate(turns[:layers]) if not on)
    )
    return {"layers_without_rope": still}
