"""What sets each family of models apart: its settings, its tensors' names, and the blocks that differ.
`llama` is the record that the others start from, and `assembly` builds a model from any record."""

from dataclasses import replace

from ..model import Config
from .llama import Family
from .mistral import Mistral
from .qwen2 import Qwen2
from .qwen3 import Qwen3

FAMILIES = {family.name: family for family in (Family(), Mistral(), Qwen2(), Qwen3())}


def gguf_family(architecture: str) -> Family | None:
    """Several families may share a GGUF architecture. The first in the table stands for them."""
    return next((family for family in FAMILIES.values() if family.gguf_name == architecture), None)


def identified(config: Config) -> Config:
    """Some files call every model a LLaMA. Then a setting that LLaMA lacks tells the real family."""
    marked = [family.name for family in FAMILIES.values() if family.mark and getattr(config, family.mark)]
    return replace(config, family=marked[-1]) if marked and config.family == "llama" else config
