"""Reading a model from a Hugging Face folder."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ...errors import Error
from ...quant.formats import BF16, F16, F32
from .. import pickles
from ..checkpoint import Checkpoint, StoredTensor, Tensors, tied_if_equal, valid_ids
from ..diagnose import about, check_present, read_head, read_json, read_text
from ..naming import HUGGING_FACE
from .settings import read_config
from .tokenizer import read_tokenizer

# In order of preference; each is whole, or in shards with an index.
WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"
ORIGIN = "llamapy_origin"  # in config.json
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_FORMATS = {"F32": F32, "F16": F16, "BF16": BF16}


def read(folder: Path, tokenizer_path: Path | None, member: Path | None = None) -> Checkpoint:
    """`member` is a weight file that the user named, and so chooses between two copies."""
    settings = read_json(folder / "config.json")
    if not settings:
        if (folder / "adapter_config.json").exists():
            raise Error("this is an adapter; merge it into its base model first")
        raise Error("no config.json here; if the model is a single file, name that file")
    with about(folder / "config.json"):
        config = read_config(settings)

    files = _weight_files(folder, member)
    stored: Tensors = {}
    for file in files:
        with about(file):
            pickled = file.suffix != ".safetensors"
            found = pickles.stored_tensors(pickles.load(file)) if pickled else _read_safetensors(file)
            if twice := found.keys() & stored.keys():
                raise Error(f"the tensor {min(twice)!r} is in another shard too")
            stored |= found
    embedding, classifier = map(HUGGING_FACE.key, ("token_embedding", "classifier"))
    if config.tied_classifier and embedding not in stored and classifier in stored:  # either name may be kept
        stored[embedding] = stored.pop(classifier)
    stored_apart = config.tied_classifier and classifier in stored  # said to be tied, which the values decide
    config = replace(config, tied_classifier=config.tied_classifier and not stored_apart)
    tensors = HUGGING_FACE.to_ours(config, stored)
    config = tied_if_equal(config, tensors) if stored_apart else config

    tokenizer = read_tokenizer(folder, tokenizer_path, config.vocab_size)
    generation = read_json(folder / "generation_config.json")
    ends = [token for file in (settings, generation) for token in _as_list(file.get("eos_token_id"))]
    stop_ids = valid_ids([tokenizer.eos_id, *ends], tokenizer)
    template, origin = _chat_template(folder), settings.get(ORIGIN, "huggingface")
    metadata = {"origin": origin, "chat_template": template, "generation_config": generation}
    return Checkpoint("Hugging Face folder", files, config, tensors, tokenizer, stop_ids, metadata)


def _chat_template(folder: Path) -> Any:
    """One, or a list of named ones. Files count before the settings, as in transformers."""
    files = {"default": folder / "chat_template.jinja"}
    files |= {file.stem: file for file in sorted(folder.glob(NAMED_TEMPLATES))}
    named = [{"name": name, "template": text} for name, file in files.items() if (text := read_text(file))]
    if [entry["name"] for entry in named] == ["default"]:
        return named[0]["template"]
    return named or read_json(folder / "tokenizer_config.json").get("chat_template")


def _weight_files(folder: Path, member: Path | None) -> list[Path]:
    for name in WEIGHT_FILES:
        files = [folder / name]
        if not os.path.lexists(files[0]):
            shards = read_json(folder / f"{name}.index.json").get("weight_map")
            names = {Path(str(x)).name for x in shards.values()} if isinstance(shards, dict) else set()
            files = [folder / shard for shard in sorted(names)]
        if files and member in (None, *files):
            check_present(files)
            return files
    if member:
        raise Error(f"these weights are neither {' nor '.join(WEIGHT_FILES)}, nor shards in the index of one")
    raise Error(f"no {' or '.join(WEIGHT_FILES)} here, whole or in shards with an .index.json")


def _read_safetensors(file: Path) -> Tensors:
    """The library checks that the tensors follow each other without gaps, which gives their offsets. Reading
    through it would hold up other threads, and keep the file's pages in our memory."""
    offset = 8 + int.from_bytes(read_head(file)[:8], "little")
    try:
        opened = safe_open(file, "numpy")
    except SafetensorError as error:
        raise Error(f"the file is truncated or damaged ({error}); download it again") from None
    tensors = {}
    for key in opened.offset_keys():
        stored = opened.get_slice(key)
        if stored.get_dtype() not in _FORMATS:
            raise Error(f"the tensor {key!r} is {stored.get_dtype()}; {', '.join(_FORMATS)} are supported")
        shape, format = tuple(stored.get_shape()), _FORMATS[stored.get_dtype()]
        tensors[key] = StoredTensor.in_file(file, offset, shape, format)
        offset += format.row_bytes(math.prod(shape))
    return tensors


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
