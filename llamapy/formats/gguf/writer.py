"""Writing a model as one GGUF file."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np

from ...errors import Error
from ...quant.formats import F32
from ...system.files import Part
from ..checkpoint import Checkpoint, StoredTensor, Tensors
from . import settings, vocabulary
from .labels import label_keys
from .reader import METADATA, TEMPLATE

ALIGNMENT = 32


def write(source: Checkpoint) -> list[Part]:
    config, metadata = source.config, dict(source.metadata)
    try:
        family, keys, tables = settings.config_keys(config)
        chats = bool(metadata.get("chat_template"))
        keys |= vocabulary.tokenizer_keys(source.tokenizer, source.stop_ids, config.vocab_size, chats)
    except Error as error:
        raise Error(f"GGUF cannot hold {error}. Use --format bin") from None
    keys = label_keys(source) | keys | {settings.SUPPRESSED: source.suppressed_ids()}
    metadata.pop("general", None)
    keys |= _template_keys(metadata.pop("chat_template", None)) | {METADATA: json.dumps(metadata)}

    tensors = settings.naming_of(family).from_ours(config, source.tensors)
    for name, table in tables.items():
        tensors[name] = StoredTensor.in_memory(table[:, None].view(np.uint8), table.shape, F32)

    parts = [Part.of(_header(family.gguf_name, keys, tensors))]
    for tensor in tensors.values():
        parts += [*tensor.parts(), Part.of(bytes(-tensor.rows * tensor.row_bytes % ALIGNMENT))]
    return parts


def _template_keys(template: Any) -> dict[str, Any]:
    """Hugging Face has one template, or a list of named ones."""
    if not isinstance(template, list):
        return {TEMPLATE: template if isinstance(template, str) else None}
    named = {str(x.get("name")): str(x.get("template")) for x in template if isinstance(x, dict)}
    keys: dict[str, Any] = {TEMPLATE: named.pop("default", None), f"{TEMPLATE}s": list(named)}
    return keys | {f"{TEMPLATE}.{name}": text for name, text in named.items()}


def _header(architecture: str, keys: dict[str, Any], tensors: Tensors) -> bytes:
    writer = gguf.GGUFWriter(None, architecture)
    for key, value in keys.items():
        if value is not None and value != []:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        size = tensor.rows * tensor.row_bytes
        format = gguf.GGMLQuantizationType[tensor.format.name.upper()]
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, raw_dtype=format)
    with TemporaryDirectory() as folder:  # the package writes only to a file of its own
        path = Path(folder, "header")
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        content = path.read_bytes()
    return content + bytes(-len(content) % ALIGNMENT)
