"""Reading a model from a Hugging Face folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import Error
from ...progress import notice
from ...quant.formats import F32
from .. import views
from ..checkpoint import Checkpoint, tied_if_equal, valid_ids
from ..diagnose import about, read_json, read_text
from ..naming import HUGGING_FACE
from .quantization import is_fp8, without_fp8
from .settings import is_multimodal, read_config
from .tokenizer import read_tokenizer
from .weights import read_tensors, weight_files

ORIGIN = "llamapy_origin"  # in config.json
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"


def read(folder: Path, tokenizer_path: Path | None, member: Path | None = None) -> Checkpoint:
    """`member` is a weight file that the user named, and so chooses between two copies."""
    settings = read_json(folder / "config.json")
    if not settings:
        raise Error("no config.json here; if the model is a single file, name that file")
    with about(folder / "config.json"):
        config = read_config(settings)

    files = weight_files(folder, member)
    stored = read_tensors(files, is_multimodal(settings))
    has_fp8 = any(map(is_fp8, stored.values()))
    stored = without_fp8(stored, settings) if has_fp8 else stored
    embedding, classifier = map(HUGGING_FACE.key, ("token_embedding", "classifier"))
    if config.tied_classifier and embedding not in stored and classifier in stored:  # either name may be kept
        stored[embedding] = stored.pop(classifier)
    stored_apart = config.tied_classifier and classifier in stored  # said to be tied, which the values decide
    config = replace(config, tied_classifier=config.tied_classifier and not stored_apart)
    tensors = HUGGING_FACE.to_ours(config, stored)
    config = tied_if_equal(config, tensors) if stored_apart else config
    if has_fp8:  # no kernel reads it, so it takes the type of the weights that were left unquantised
        dtype = stored[embedding].format
        tensors |= {
            name: views.rounded(x, dtype) for name, x in tensors.items() if x.format is F32 and x.shape[1:]
        }

    tokenizer = read_tokenizer(folder, tokenizer_path, config.vocab_size)
    generation = read_json(folder / "generation_config.json")
    stop_ids = valid_ids([tokenizer.eos_id, *listed_ends(folder)], tokenizer)
    template, origin = chat_template(folder), settings.get(ORIGIN, "huggingface")
    metadata = {"origin": origin, "chat_template": template, "generation_config": generation}
    if is_multimodal(settings):
        notice("this model also takes images or sound; llamapy opens its text model alone")
    return Checkpoint("Hugging Face folder", files, config, tensors, tokenizer, stop_ids, metadata)


def listed_ends(folder: Path) -> list[Any]:
    """The ids at which a folder's settings say to stop, unchecked."""
    settings, generation = (read_json(folder / f"{name}.json") for name in ("config", "generation_config"))
    files = settings, settings.get("text_config"), generation
    return [token for file in files if isinstance(file, dict) for token in _as_list(file.get("eos_token_id"))]


def chat_template(folder: Path) -> Any:
    """One, or a list of named ones. Files count before the settings, as in transformers."""
    files = {"default": folder / "chat_template.jinja"}
    files |= {file.stem: file for file in sorted(folder.glob(NAMED_TEMPLATES))}
    named = [{"name": name, "template": text} for name, file in files.items() if (text := read_text(file))]
    if [entry["name"] for entry in named] == ["default"]:
        return named[0]["template"]
    older = (
        read_json(folder / f"{name}.json").get("chat_template")
        for name in ("tokenizer_config", "chat_template")
    )
    return named or next(filter(None, older), None)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
