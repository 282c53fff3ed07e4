"""What sets each family of models apart: its settings, its tensors' names, and the blocks that differ.
`llama` is the record that the others start from, and `assembly` builds a model from any record."""

from collections import UserDict
from dataclasses import replace
from importlib import import_module
from typing import Any

from ..model import Config
from .llama import Family, Settings


class Records(UserDict[str, Any]):
    """A family's file is imported when it is first needed, so that no model waits for the others'."""

    def __getitem__(self, name: str) -> Family:
        if isinstance(self.data[name], str):
            file, record = self.data[name].split(".")
            self.data[name] = getattr(import_module(f".{file}", __name__), record)()
        return self.data[name]


FAMILIES = Records(
    llama="llama.Family",
    smollm3="smollm3.SmolLM3",
    mistral="mistral.Mistral",
    mixtral="mixtral.Mixtral",
    ministral="ministral.Ministral",
    ministral3="ministral3.Ministral3",
    qwen2="qwen2.Qwen2",
    qwen3="qwen3.Qwen3",
    qwen3_moe="qwen3_moe.Qwen3Moe",
    granite="granite.Granite",
    granitemoe="granite_moe.GraniteMoe",
    phi3="phi3.Phi3",
    gemma3_text="gemma3.Gemma3",
    gemma4_text="gemma4.Gemma4",
    gemma4_unified_text="gemma4.Gemma4Unified",
    gpt_oss="gpt_oss.GptOss",
)
# A field of `Config` that LLaMA lacks, and the family that it tells. The first that is set decides.
_MARKS = {"qk_norm": "qwen3", "qkv_bias": "qwen2", "sliding_window": "mistral"}


def gguf_family(architecture: str, keys: Settings) -> Family | None:
    """Several families may share a GGUF architecture. Unless a key marks one, the first stands for them."""
    sharers = [family for family in FAMILIES.values() if family.gguf_name == architecture]
    marked = [family for family in sharers if keys.get(f"{architecture}.{family.gguf_mark}")]
    return next(iter(marked + sharers), None)


def identified(config: Config) -> Config:
    """Some files call every model a LLaMA. Then a setting that LLaMA lacks tells the real family."""
    marked = [family for field, family in _MARKS.items() if getattr(config, field)]
    return replace(config, family=marked[0]) if marked and config.family == "llama" else config
