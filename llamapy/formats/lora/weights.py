"""An adapter's tensors, sorted by what they do to which tensor of a Hugging Face model."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import Error
from ...progress import notice
from ..checkpoint import Tensors
from ..hf.weights import read_tensors, text_model
from .changes import Lora, TrainedRows
from .settings import Settings

# A module's name, the wrappers that peft has put around it, and the part that it has added.
_ADDED = re.compile(
    r"(?P<module>.+?)(?P<wrappers>(?:\.base_layer)*)\.(?:token_adapter\.)?"
    r"(?P<part>lora_(?:embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)(?:\.weight)?"
)
_FROZEN = re.compile(r"(\.token_adapter)?(\.base_layer)+(?=\.)|\.original_module(?=\.)")
# The parameters of a module of experts, in the order in which peft wraps them.
_EXPERTS = "gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias"


@dataclass
class Changes:
    """Each is by the key of the tensor that it changes, and they are made in this order."""

    frozen: Tensors = field(default_factory=dict)  # the base model's own, saved because it may be resized
    saved: Tensors = field(default_factory=dict)  # trained whole, or else saved as the frozen ones are
    rows: dict[str, TrainedRows] = field(default_factory=dict)
    loras: dict[str, Lora] = field(default_factory=dict)


def read_changes(file: Path, settings: Settings, interleaves_experts: bool) -> Changes:
    changes, added = Changes(), defaultdict[tuple[str, int], Tensors](dict)
    for key, tensor in _read_text_model(file).items():
        if found := _ADDED.fullmatch(key):
            added[found["module"], found["wrappers"].count(".")][found["part"]] = tensor
        elif _FROZEN.search(key):
            changes.frozen[_FROZEN.sub("", key)] = tensor
        else:
            changes.saved[key.replace(".modules_to_save.", ".")] = tensor

    loras = {}
    for (module, depth), parts in added.items():
        key = _parameter(module, depth, settings)
        if rows := parts.pop("trainable_tokens_delta", None):
            changes.rows[key] = TrainedRows(key, _token_ids(module, settings), rows)
        if parts:
            loras[key] = parts
    # The patterns are matched against a module's name, unless it was the parameter that was targeted.
    modules = [key if settings.targets(key) else key.removesuffix(".weight") for key in loras]
    for (key, parts), (rank, scale) in zip(loras.items(), settings.scaling(modules), strict=True):
        prefix = "lora_embedding_" if "lora_embedding_A" in parts else "lora_"
        a, b, magnitude = map(parts.get, (f"{prefix}A", f"{prefix}B", "lora_magnitude_vector"))
        if not (a and b) or bool(magnitude) != settings.dora:
            raise Error(f"the tensors for {key} are not those of {'DoRA' if settings.dora else 'LoRA'}")
        of_experts = settings.targets(key) and a.rows > rank and not key.endswith("_bias")
        transposed = _swaps_experts(settings, interleaves_experts) if of_experts else prefix != "lora_"
        changes.loras[key] = Lora(file, key, a, b, rank, scale, transposed, magnitude)
    return changes


def _read_text_model(file: Path) -> Tensors:
    stored = {
        key.replace("_orig_mod.", "").removeprefix("base_model.model."): tensor
        for key, tensor in read_tensors([file]).items()
    }
    if not stored or not all(tensor.shape and all(tensor.shape) for tensor in stored.values()):
        raise Error("its tensors are empty, as when shards were not gathered before saving; save it again")
    if not any("language_model." in key for key in stored):
        return stored
    if len(text := text_model(stored)) < len(stored):
        notice("the adapter also changes how images or sound are read; llamapy merges its text part alone")
    return text


def _parameter(module: str, depth: int, settings: Settings) -> str:
    """Each parameter of a module gets a wrapper, and the key names only how deep that lies."""
    keys = [key for name in reversed(_EXPERTS) if settings.targets(key := f"{module}.{name}")]
    keys = keys if keys and module.endswith("experts") else [f"{module}.weight"]
    if depth >= len(keys):
        raise Error(f"{module} has more adapters than target_parameters names")
    return keys[depth]


def _token_ids(module: str, settings: Settings) -> list[int]:
    """A classifier that is tied has the embedding's."""
    listed = settings.token_ids
    return next((ids for end, ids in listed.items() if module.endswith(end)), next(iter(listed.values()), []))


def _swaps_experts(settings: Settings, interleaves_experts: bool) -> bool:
    """Some versions of peft took an expert's outputs for its inputs."""
    if interleaves_experts:
        return settings.peft_version == (0, 19, 0)
    return settings.peft_version < (0, 19, 1)
