"""What sets each family of models apart: its settings, its tensors' names, and the blocks that differ.
`llama` is the record that the others start from, and `assembly` builds a model from any record."""

from dataclasses import replace

from ..model import Config
from .gemma3 import Gemma3
from .gemma4 import Gemma4, Gemma4Unified
from .gpt_oss import GptOss
from .granite import Granite
from .granite_moe import GraniteMoe
from .llama import Family, Settings
from .ministral import Ministral
from .ministral3 import Ministral3
from .mistral import Mistral
from .mixtral import Mixtral
from .phi3 import Phi3
from .qwen2 import Qwen2
from .qwen3 import Qwen3
from .qwen3_moe import Qwen3Moe
from .smollm3 import SmolLM3

FAMILIES = {
    record.name: record()
    for record in (
        *(Family, SmolLM3, Phi3, GptOss),
        *(Mistral, Mixtral, Ministral, Ministral3),
        *(Qwen2, Qwen3, Qwen3Moe),
        *(Granite, GraniteMoe),
        *(Gemma3, Gemma4, Gemma4Unified),
    )
}


def gguf_family(architecture: str, keys: Settings) -> Family | None:
    """Several families may share a GGUF architecture. Unless a key marks one, the first stands for them."""
    sharers = [family for family in FAMILIES.values() if family.gguf_name == architecture]
    marked = [family for family in sharers if keys.get(f"{architecture}.{family.gguf_mark}")]
    return next(iter(marked + sharers), None)


def identified(config: Config) -> Config:
    """Some files call every model a LLaMA. Then a setting that LLaMA lacks tells the real family."""
    marked = [family.name for family in FAMILIES.values() if family.mark and getattr(config, family.mark)]
    return replace(config, family=marked[-1]) if marked and config.family == "llama" else config
