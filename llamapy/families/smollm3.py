"""SmolLM3: every fourth layer has no RoPE, so it finds a token equally well at any distance."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from ..errors import Error
from ..model import Config, LayerConfig, RopeConfig
from .llama import Family, Settings
from .patterns import every

PERIOD = 4  # GGUF has no key for it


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
    gguf_name, gguf_rope_tables = "smollm3", ()

    def layer_config(self, config: SmolLM3Config, index: int) -> LayerConfig:
        layer, still = super().layer_config(config, index), NoRope(config.rope_theta, config.head_size)
        return replace(layer, rope=still) if index in config.layers_without_rope else layer

    def read_hf(self, settings: Settings) -> Settings:
        count, turns = settings["num_hidden_layers"], settings.get("no_rope_layers")  # there, 1 means RoPE
        if set(settings.get("layer_types") or []) - {"full_attention"}:
            raise Error("layer_types: sliding layers are not supported with model_type 'smollm3'")
        if turns is None:
            return {"layers_without_rope": every(settings["no_rope_layer_interval"], count)}
        return {"layers_without_rope": tuple(index for index, on in enumerate(turns[:count]) if not on)}

    def write_hf(self, config: SmolLM3Config, settings: Settings) -> Settings:
        turns = [int(index not in config.layers_without_rope) for index in range(config.n_layers)]
        return settings | {"no_rope_layers": turns}

    def read_gguf(self, keys: Settings, tensors: Collection[str]) -> Settings:
        return {"layers_without_rope": every(PERIOD, keys["block_count"])}

    def write_gguf(self, config: SmolLM3Config) -> Settings:
        if config.layers_without_rope != every(PERIOD, config.n_layers):
            raise Error("layers without RoPE other than every fourth")
        return {}
