"""What Ollama, LM Studio and the hub show of a model: GGUF's `general` keys, and the type in a file's name.

A checkpoint keeps those keys, without their prefix, in `metadata["general"]`.
"""

import math
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import Error
from ...quant.recipes import DTYPES, FILE_TYPES
from ..checkpoint import Checkpoint

_TYPE_AT_END = re.compile(r"(?:^|[-._])([it]?q\d(?:_[a-z0-9]{1,3}){1,2}|b?f16|f32)$", re.IGNORECASE)
_NOT_LABELS = "architecture", "alignment", "quantization_version", "sampling.", "type"


def read_labels(keys: dict[str, Any]) -> dict[str, Any]:
    return _writable(
        {key.removeprefix("general."): x for key, x in keys.items() if key.startswith("general.")}
    )


def _writable(labels: Any) -> dict[str, Any]:
    def is_plain(value: Any) -> bool:
        if isinstance(value, list):
            return all(isinstance(item, str) for item in value)
        return isinstance(value, str) or (type(value) is int and 0 <= value < 2**32)

    pairs = labels.items() if isinstance(labels, dict) else ()
    return {key: value for key, value in pairs if is_plain(value) and not key.startswith(_NOT_LABELS)}


def labelled(model: Checkpoint, dtype: str | None, source_name: str | None) -> Checkpoint:
    """After conversion to `dtype`. A model without a name takes that of the folder or file it came from."""
    labels = _writable(model.metadata.get("general"))
    if dtype:
        labels = {key: value for key, value in labels.items() if key not in ("file_type", "quantized_by")}
        labels |= {"file_type": FILE_TYPES[dtype]} if dtype in FILE_TYPES else {}
    if source_name:
        name = re.sub(r"(\.(gguf|bin|pth?|safetensors))?([:@].*)?$", "", source_name)
        labels.setdefault("name", _TYPE_AT_END.sub("", name).encode(errors="replace").decode())
    others = {key: value for key, value in model.metadata.items() if key != "general"}
    return replace(model, metadata=others | ({"general": labels} if labels else {}))


def label_keys(model: Checkpoint) -> dict[str, Any]:
    import gguf

    labels, sizes = _writable(model.metadata.get("general")), Counter[int]()
    for tensor in model.tensors.values():
        sizes[len(tensor.shape)] += math.prod(tensor.shape)
    experts = getattr(model.config, "n_experts", 0) if sizes[3] else 0
    size = gguf.size_label(sizes.total(), sizes[1] + sizes[2], sizes[3] // max(experts, 1), experts)
    usual = Counter(x.format.name.upper() for x in model.tensors.values() if len(x.shape) > 1).most_common()[
        0
    ][0]
    file_types = [int(x) for x in gguf.LlamaFileType if x.name.partition("_")[2] in (usual, f"{usual}_M")]
    defaults = {"type": "model", "size_label": size, "file_type": file_types[0] if file_types else None}
    return {
        f"general.{key}": value for key, value in (defaults | labels | {"quantization_version": 2}).items()
    }


def dtype_in_name(output: Path, source: Checkpoint) -> str | None:
    """What a name like `x-Q4_K_M.gguf` asks for, unless the source has that already."""
    if not (found := _TYPE_AT_END.search(output.stem)):
        return None
    if (dtype := found[1].lower()) in DTYPES:
        stored = _writable(source.metadata.get("general")).get("file_type")
        return None if stored == FILE_TYPES.get(dtype, -1) else dtype
    if not any(tensor.format.name.startswith(dtype.split("_")[0]) for tensor in source.tensors.values()):
        choices = f"name one of {', '.join(map(str.upper, DTYPES))}, or give --dtype"
        raise Error(f"the name asks for {dtype.upper()}, which cannot be written; {choices}")
    return None
