"""Writing a model as a Hugging Face folder."""

import json
import struct
from pathlib import Path
from typing import Any

from ...errors import Error
from ...system.files import Part
from ..checkpoint import Checkpoint, Tensors
from ..naming import HUGGING_FACE
from .reader import NAMED_TEMPLATES, ORIGIN
from .settings import config_json
from .tokenizer import tokenizer_contents

_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
# We write none of these, and a reader would take them for part of the model.
_STRAYS = ["chat_template.jinja", NAMED_TEMPLATES, "*.index.json"]
_STRAYS += ["special_tokens_map.json", "added_tokens.json", "tokenizer.model", "adapter_config.json"]


def write(source: Checkpoint, folder: Path) -> dict[Path, list[Part]]:
    if folder.exists() and not folder.is_dir():
        raise Error("this is a file, and the hf format is a folder")
    if (folder / "config.json").exists() and any(folder.samefile(file.parent) for file in source.files):
        raise Error("this is the source's folder; choose another for the output")
    if strays := [file.name for pattern in _STRAYS for file in folder.glob(pattern)]:
        raise Error(f"{strays[0]} here belongs to another model; choose a new folder")
    try:
        config, contents = config_json(source.config), tokenizer_contents(source.tokenizer)
    except Error as error:
        raise Error(f"a Hugging Face folder cannot hold {error}. Use --format bin") from None

    ids = {"bos_token_id": source.tokenizer.bos_id, "eos_token_id": source.tokenizer.eos_id}
    dtype = _DTYPES[source.tensors["layers.0.wq"].format.name]
    contents["config.json"] = config | ids | {"torch_dtype": dtype, ORIGIN: source.metadata.get("origin")}
    generation = source.metadata.get("generation_config")
    generation = generation if isinstance(generation, dict) else {}
    contents["generation_config.json"] = ids | generation | {"eos_token_id": source.stop_ids or None}
    if template := source.metadata.get("chat_template"):
        contents["tokenizer_config.json"]["chat_template"] = template

    files = {folder / name: [Part.of(_as_bytes(content))] for name, content in contents.items()}
    weights = _safetensors(HUGGING_FACE.from_ours(source.config, source.tensors))
    return {folder / "model.safetensors": weights} | files


def _safetensors(tensors: Tensors) -> list[Part]:
    """A JSON header, then the rows. The library's own writer wants every tensor in memory at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    parts, offset = [], 0
    # The widest types come first, so that every tensor is aligned.
    for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].format.row_bytes(1)):
        end, dtype = offset + tensor.rows * tensor.row_bytes, tensor.format.name.upper()
        header[key] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [offset, end]}
        parts += tensor.parts()
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return [Part.of(struct.pack("<Q", len(text)) + text), *parts]


def _as_bytes(content: Any) -> bytes:
    return content if isinstance(content, bytes) else json.dumps(content, indent=2).encode() + b"\n"
