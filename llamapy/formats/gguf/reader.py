"""Reading a model from a GGUF file, or from the shards of one."""

import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import Error
from ...families import FAMILIES, Family, gguf_family
from ...quant.formats import FORMATS, Format
from ...system.nesting import parse_json
from ...tokenizer import Tokenizer
from ..checkpoint import Checkpoint, StoredTensor, Tensors, tied_if_equal
from ..diagnose import about, check_not_cut, check_present, read_head
from . import header, labels, settings, vocabulary

SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
TEMPLATE, METADATA = "tokenizer.chat_template", "llamapy.metadata"
_TYPES = {format.number: format for format in FORMATS.values()}


def read(path: Path, other_tokenizer: Callable[[int], Tokenizer] | None) -> Checkpoint:
    """`other_tokenizer` opens one for a vocabulary size, to use in place of the file's own."""
    headers = read_shards(path)
    keys = next(iter(headers.values())).keys
    family = family_of(keys)
    if not any(found.tensors for found in headers.values()):
        raise Error("this GGUF file has no tensors, only a vocabulary; it can serve as a tokenizer, after -z")

    stored: Tensors = {}
    for file, found in headers.items():
        with about(file):
            _add_tensors(stored, file, found.tensors)
    config = settings.read_config(family, keys, stored)
    tensors = settings.naming_of(family).to_ours(config, stored)
    config = tied_if_equal(config, tensors)

    if other_tokenizer:
        tokenizer = vocabulary.with_special_tokens(other_tokenizer(config.vocab_size), keys)
    else:
        tokenizer = vocabulary.read_tokenizer(keys)
    stop_ids = vocabulary.read_stop_ids(tokenizer, keys)
    return Checkpoint("GGUF", list(headers), config, tensors, tokenizer, stop_ids, _metadata(keys))


def family_of(keys: dict[str, Any]) -> Family:
    architecture, role = str(keys.get("general.architecture")), keys.get("general.type", "model")
    if role == "adapter":
        raise Error("this GGUF file is an adapter; merge it into its base model first")
    if role != "model" or architecture == "clip":
        kind = architecture if role == "model" else role
        raise Error(f"this GGUF file is no language model: it is of the kind {kind!r:.40}")
    if not (family := gguf_family(architecture, keys)):
        known = ", ".join(dict.fromkeys(family.gguf_name for family in FAMILIES.values()))
        raise Error(f"the architecture {architecture!r:.40} is not supported, only {known}")
    return family


def first_shards(names: Iterable[str]) -> list[str]:
    """The GGUF models among some files' names. The others named here are for images, and for quantising."""
    models = (x for x in names if x.endswith(".gguf") and not re.search(r"mmproj|imatrix\.gguf", x))
    return sorted({SHARD.sub(r"-00001-of-\2.gguf", name) for name in models})


def read_shards(path: Path) -> dict[Path, header.Header]:
    """The headers of all the files that this one belongs with, in order."""
    given = header.read(path)
    count, name = given.keys.get("split.count", 1), SHARD.search(path.name)
    if count in (0, 1):
        return {path: given}
    if not name or int(name[2]) != count:
        raise Error(f"this is one of {count!r:.20} shards, whose names must end like -00001-of-0000N.gguf")
    files = [path.with_name(SHARD.sub(rf"-{n + 1:05}-of-\2.gguf", path.name)) for n in range(int(name[2]))]
    check_present(files)
    headers = {}
    for file in files:
        with about(file):
            read_head(file)
            headers[file] = given if file == path else header.read(file)
    return headers


def _add_tensors(stored: Tensors, file: Path, entries: list[header.TensorEntry]) -> None:
    end = 0
    for entry in sorted(entries, key=lambda entry: entry.offset):
        (name, shape, _, offset), format = entry, format_of(entry)
        if name in stored or offset < end or not shape or (format.quantized and shape[-1] % format.columns):
            raise Error(f"the header is damaged at the tensor {name!r}")
        stored[name] = StoredTensor.in_file(file, offset, shape, format)
        end = offset + math.prod(shape[:-1]) * format.row_bytes(shape[-1])
    check_not_cut(file, end)


def format_of(tensor: header.TensorEntry) -> Format:
    if tensor.type not in _TYPES:
        from gguf import GGMLQuantizationType

        name = next((x.name for x in GGMLQuantizationType if x == tensor.type), f"of type {tensor.type}")
        raise Error(
            f"the tensor {tensor.name!r} is {name}; {', '.join(map(str.upper, FORMATS))} are supported"
        )
    return _TYPES[tensor.type]


def _metadata(keys: dict[str, Any]) -> dict[str, Any]:
    metadata: dict[str, Any] = {"origin": "gguf"}
    with suppress(KeyError, TypeError, ValueError):  # the key is ours, and optional
        metadata |= parse_json(keys[METADATA])
    metadata["general"] = labels.read_labels(keys)
    if sampling := settings.read_sampling(keys):
        stored = metadata.get("generation_config")
        metadata["generation_config"] = (stored if isinstance(stored, dict) else {}) | sampling
    named = [
        {"name": key.removeprefix(TEMPLATE).lstrip(".") or "default", "template": template}
        for key, template in keys.items()
        if key.startswith(TEMPLATE) and isinstance(template, str)
    ]
    if named:
        metadata["chat_template"] = named if len(named) > 1 else named[0]["template"]
    return metadata
