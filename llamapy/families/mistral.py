"""Mistral: a token may see only a sliding window of the tokens before it."""

from ..model import Config
from .llama import Family, Settings, check_alike


class Mistral(Family):
    name, hf_class = "mistral", "MistralForCausalLM"
    hf_defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}

    def read_hf(self, settings: Settings) -> Settings:
        check_alike(set(settings.get("layer_types") or []))
        return {"sliding_window": settings["sliding_window"]}

    def write_hf(self, config: Config, settings: Settings) -> Settings:
        return settings | {"sliding_window": config.sliding_window}
