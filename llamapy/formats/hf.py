"""Hugging Face folders: `config.json`, safetensors weights and a tokenizer."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks for)
import numpy as np
from safetensors import SafetensorError, safe_open

from ..errors import Error
from ..model import Config
from ..quant import BF16, F16, F32
from ..tokenizer import HuggingFaceTokenizer, Tokenizer
from .checkpoint import Checkpoint, StoredTensor, valid_id, valid_ids
from .diagnose import about, read_head
from .tokenizer_files import fitting_tokenizer, read_tokenizer

_NAMES = {
    "model.embed_tokens.weight": "token_embedding",
    "model.norm.weight": "final_norm",
    "lm_head.weight": "classifier",
    "input_layernorm.weight": "attention_norm",
    "self_attn.q_proj.weight": "wq",
    "self_attn.k_proj.weight": "wk",
    "self_attn.v_proj.weight": "wv",
    "self_attn.o_proj.weight": "wo",
    "post_attention_layernorm.weight": "ffn_norm",
    "mlp.gate_proj.weight": "w1",
    "mlp.up_proj.weight": "w3",
    "mlp.down_proj.weight": "w2",
}
_FORMATS = {"F32": F32, "F16": F16, "BF16": BF16}
# Settings that would change the result, with the only value of each that the forward pass computes.
_SUPPORTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_type": "default",
    "partial_rotary_factor": 1.0,
}


def read(folder: Path, tokenizer_path: Path | None) -> Checkpoint:
    settings = _read_json(folder / "config.json")
    if not settings:
        adapter = (folder / "adapter_config.json").exists()
        raise Error(
            "this is an adapter; merge it into its base model first" if adapter else "no config.json here"
        )
    with about(folder / "config.json"):
        config = _config(settings)

    files = _weight_files(folder)
    tensors = {name: tensor for file in files for name, tensor in _read_tensors(file, config).items()}
    if config.tied_classifier and "classifier" in tensors:  # said to be tied, yet stored
        if "token_embedding" in tensors and not _equal(tensors["classifier"], tensors["token_embedding"]):
            config = replace(config, tied_classifier=False)
        else:
            tensors["token_embedding"] = tensors.pop("classifier")

    tokenizer_settings = _read_json(folder / "tokenizer_config.json")
    tokenizer = _tokenizer(folder, tokenizer_path, config.vocab_size)
    _set_special_tokens(tokenizer, tokenizer_settings, settings)
    generation = _read_json(folder / "generation_config.json")
    ends = [
        tokenizer.eos_id,
        *_as_list(settings.get("eos_token_id")),
        *_as_list(generation.get("eos_token_id")),
    ]
    stop_ids = valid_ids(ends, tokenizer)

    template = _read_text(folder / "chat_template.jinja") or tokenizer_settings.get("chat_template")
    metadata = {"origin": "huggingface", "chat_template": template, "generation_config": generation}
    return Checkpoint("Hugging Face folder", files, config, tensors, tokenizer, stop_ids, metadata)


def _config(settings: dict[str, Any]) -> Config:
    # transformers 4 has the RoPE base at the top level, and version 5 inside `rope_parameters`.
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise Error(f"the RoPE settings {rope!r} are not supported")
    settings = settings | rope | {"rope_type": rope.get("rope_type", rope.get("type"))}
    for key, supported in _SUPPORTED.items():
        if settings.get(key) not in (None, supported):
            raise Error(f"{key} {settings[key]!r} is not supported, only {supported!r}")
    if settings.get("quantization_config"):
        raise Error("quantization_config is not supported; use the model's unquantised weights")
    try:
        dim, heads = settings["hidden_size"], settings["num_attention_heads"]
        return Config(
            dim=dim,
            hidden_dim=settings["intermediate_size"],
            n_layers=settings["num_hidden_layers"],
            n_heads=heads,
            n_kv_heads=settings.get("num_key_value_heads") or heads,
            head_size=settings.get("head_dim") or dim // heads,
            vocab_size=settings["vocab_size"],
            seq_len=settings.get("max_position_embeddings", 2048),
            tied_classifier=bool(settings.get("tie_word_embeddings")),
            rope_theta=settings.get("rope_theta", 10000.0),
            norm_epsilon=settings.get("rms_norm_eps", 1e-6),
        )
    except KeyError as error:
        raise Error(f"{error.args[0]} is missing") from None
    except (TypeError, ZeroDivisionError):
        raise Error("hidden_size and num_attention_heads must be positive whole numbers") from None


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    shards = _read_json(folder / "model.safetensors.index.json").get("weight_map")
    if not isinstance(shards, dict):
        raise Error("no model.safetensors here, whole or in shards; other weight files are not supported")
    return [folder / name for name in sorted({Path(str(name)).name for name in shards.values()})]


def _read_tensors(file: Path, config: Config) -> dict[str, StoredTensor]:
    tensors = {}
    with about(file):
        read_head(file)
        try:
            opened = safe_open(file, "numpy")
        except SafetensorError as error:
            raise Error(f"the file is truncated or damaged ({error}); download it again") from None
        for key in opened.offset_keys():
            if key.endswith("rotary_emb.inv_freq"):  # a copy of what the config says
                continue
            layer = re.fullmatch(r"model\.(layers\.\d+\.)(.*)", key)
            name = layer[1] + _NAMES.get(layer[2], layer[2]) if layer else _NAMES.get(key, key)
            stored = opened.get_slice(key)
            if stored.get_dtype() not in _FORMATS:
                raise Error(
                    f"the tensor {key!r} is {stored.get_dtype()}; {', '.join(_FORMATS)} are supported"
                )
            reader: Callable[[int, int], np.ndarray] = partial(_read_rows, file, key)
            if name.endswith((".wq", ".wk")):
                reader = partial(_interleave, reader, config.head_size)
            tensors[name] = StoredTensor(tuple(stored.get_shape()), _FORMATS[stored.get_dtype()], reader)
    return tensors


def _read_rows(file: Path, key: str, start: int, stop: int) -> np.ndarray:
    with safe_open(file, "numpy") as opened:  # anew each time, so that the pages read leave our memory
        return opened.get_slice(key)[start:stop]


def _interleave(
    read_rows: Callable[[int, int], np.ndarray], head_size: int, start: int, stop: int
) -> np.ndarray:
    """Hugging Face turns rows j and j + head_size / 2 of a head together; we turn 2j and 2j + 1."""
    first, last = start // head_size, -(-stop // head_size)
    heads = read_rows(first * head_size, last * head_size).reshape(last - first, 2, head_size // 2, -1)
    return heads.swapaxes(1, 2).reshape((last - first) * head_size, -1)[start % head_size :][: stop - start]


def _equal(a: StoredTensor, b: StoredTensor) -> bool:
    rows = a.shape[0] if a.shape else 0
    chunks = [(start, min(start + 1024, rows)) for start in range(0, rows, 1024)]
    return a.shape == b.shape and all(np.array_equal(a.read(*chunk), b.read(*chunk)) for chunk in chunks)


def _tokenizer(folder: Path, given: Path | None, vocab_size: int) -> Tokenizer:
    if given:
        return fitting_tokenizer([given], vocab_size)
    for name in ("tokenizer.json", "tokenizer.model"):
        if (folder / name).exists():
            return read_tokenizer(folder / name)
    raise Error("no tokenizer.json or tokenizer.model here; name a tokenizer with -z")


def _set_special_tokens(
    tokenizer: Tokenizer, tokenizer_settings: dict[str, Any], settings: dict[str, Any]
) -> None:
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        tokenizer.adds_bos = bool(tokenizer_settings.get("add_bos_token", True))
        return

    def special(name: str) -> int | None:
        spelling = tokenizer_settings.get(name)
        spelling = spelling.get("content") if isinstance(spelling, dict) else spelling
        token = tokenizer.token_id(spelling) if isinstance(spelling, str) else settings.get(f"{name}_id")
        return valid_id(token, tokenizer)

    tokenizer.eos_id = special("eos_token")
    if not tokenizer.adds_bos:
        tokenizer.bos_id = special("bos_token")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _read_text(path: Path) -> str | None:
    if not os.path.lexists(path):  # a dangling link is a missing download, and no absent setting
        return None
    with about(path):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise Error("the file must be UTF-8 text") from None


def _read_json(path: Path) -> dict[str, Any]:
    """No settings, if there is no such file."""
    text = _read_text(path)
    with about(path):
        try:
            content = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            read_head(path)
            raise Error(f"this is not valid JSON ({error})") from None
        if not isinstance(content, dict):
            raise Error("this is not a JSON object")
        return content
