"""The checkpoints that name their tensors as Meta does: llama2.c's `.pt`, and Meta's own `.pth` shards."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error
from ..families import identified
from ..graph.rope_scaling import LLAMA3_TURNS, RopeScaling
from ..model import Config
from ..progress import notice
from . import llama2c, pickles
from .checkpoint import Checkpoint, StoredTensor, Tensors, tied_if_equal, valid_ids
from .diagnose import about, check_present, check_settings, read_json
from .naming import META
from .tokenizer_files import find_tokenizer

SHARD = re.compile(r"consolidated\.(\d\d)\.pth")
# All keys that these files may have. Some are for training, or give sizes that the tensors tell us anyway.
_SETTINGS = {"vocab_size", "hidden_dim", "multiple_of", "ffn_dim_multiplier", "dropout", "max_batch_size"}
_SETTINGS |= {"dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "max_seq_len", "norm_eps"}
_SETTINGS |= {"rope_theta", "use_scaled_rope", "rope_scaling_factor", "sliding_window"}


def read_training_checkpoint(path: Path, tokenizer_path: Path | None) -> Checkpoint:
    content = pickles.load(path)
    if not (isinstance(content.get("model"), dict) and isinstance(content.get("model_args"), dict)):
        raise Error(
            "this PyTorch file has no `model` and `model_args`, as llama2.c saves them;"
            " bare weights need their params.json or config.json beside them"
        )
    settings = {"max_seq_len": 2048} | content["model_args"]
    config, tensors = _model(settings, pickles.stored_tensors(content["model"]))
    return llama2c.checkpoint("llama2.c training checkpoint", path, config, tensors, tokenizer_path)


def read_meta(folder: Path, tokenizer_path: Path | None) -> Checkpoint:
    numbers = [int(found[1]) for file in folder.iterdir() if (found := SHARD.fullmatch(file.name))]
    settings, files = read_json(folder / "params.json"), _shards(folder, max(numbers, default=0) + 1)
    if not settings:
        raise Error("no params.json here")
    shards = []
    for file in files:
        with about(file):
            shards.append(pickles.stored_tensors(pickles.load(file)))
    _shards(folder, _shard_count(shards[0], settings))  # the last ones may be missing
    config, tensors = _model(settings, _joined(shards, settings.get("dim")))

    # Llama 1 keeps one tokenizer above its models, and Llama 3's own is in a format that we do not read.
    names = "tokenizer.model", "tokenizer.json"
    places = [home / name for home in (folder, folder / "..") for name in names]
    tokenizer = find_tokenizer(tokenizer_path, places, config.vocab_size)
    stop_ids = valid_ids([tokenizer.eos_id, *tokenizer.end_ids()], tokenizer)
    if tokenizer.eos_id is None and stop_ids:
        tokenizer.eos_id = stop_ids[0]
    return Checkpoint("Meta checkpoint", files, config, tensors, tokenizer, stop_ids, {"origin": "meta"})


def _model(settings: dict[str, Any], stored: Tensors) -> tuple[Config, Tensors]:
    def rows(name: str) -> int:
        tensor = stored.get(META.key(name))
        if tensor is None or not tensor.shape:
            raise Error(f"the tensor {META.key(name)} is missing")
        return tensor.shape[0]

    given = {key: value for key, value in settings.items() if value is not None}
    with check_settings(given, _SETTINGS):
        config = Config(
            dim=given["dim"],
            hidden_dim=given.get("hidden_dim") or rows("layers.0.w1"),
            n_layers=given["n_layers"],
            n_heads=given["n_heads"],
            n_kv_heads=given.get("n_kv_heads", given["n_heads"]),
            head_size=given.get("head_dim", given["dim"] // given["n_heads"]),
            vocab_size=rows("token_embedding"),  # Meta's setting is -1
            seq_len=given.get("max_seq_len") or _trained_length(given),
            tied_classifier=False,
            rope_theta=given.get("rope_theta", 10000.0),
            norm_epsilon=given.get("norm_eps", 1e-5),
            sliding_window=given.get("sliding_window"),
        )
        if given.get("use_scaled_rope"):
            small = config.dim in (2048, 3072)  # Llama 3.2 1B and 3B, which params.json tells in no other way
            factor = given.get("rope_scaling_factor", 32.0 if small else 8.0)
            config = replace(config, rope_scaling=RopeScaling("llama3", factor, 8192, *LLAMA3_TURNS))
    config = identified(config)
    tensors = META.to_ours(config, stored)
    return tied_if_equal(config, tensors), tensors


def _trained_length(settings: dict[str, Any]) -> int:
    """Meta's files leave it out, but the other settings tell its releases apart."""
    if settings.get("use_scaled_rope"):
        length = 131072  # Llama 3.1 and later
    elif settings.get("norm_eps") == 1e-6:
        length = 2048  # Llama 1
    else:
        length = {500000: 8192, 1000000: 16384}.get(settings.get("rope_theta", 0), 4096)  # 3, Code Llama, 2
    notice(f"params.json has no max_seq_len; taking {length}")
    return length


def _shards(folder: Path, count: int) -> list[Path]:
    files = [folder / f"consolidated.{number:02}.pth" for number in range(count)]
    check_present(files)
    return files


def _shard_count(shard: Tensors, settings: dict[str, Any]) -> int:
    """Each shard has an equal share of the query heads, so one of them tells how many shards there are."""
    wq = shard.get(META.key("layers.0.wq"))
    if not wq or len(wq.shape) != 2:
        return 1
    with check_settings(settings):
        whole = settings["head_dim"] * settings["n_heads"] if settings.get("head_dim") else wq.columns
        return int(min(whole // wq.shape[0], 100))


def _joined(shards: list[Tensors], dim: Any) -> Tensors:
    """Each shard has a slice of every matrix, and all of every vector."""
    shapes = [{key: (tensor.shape, tensor.format) for key, tensor in shard.items()} for shard in shards]
    if any(other != shapes[0] for other in shapes):
        raise Error("the consolidated.*.pth files are not shards of one model")

    joined = {}
    for key, first in shards[0].items():
        slices = [shard[key] for shard in shards]
        if len(slices) == 1 or len(first.shape) != 2:
            joined[key] = first
        elif key.endswith(("wo.weight", "w2.weight")) or ("embeddings" in key and first.columns != dim):
            joined[key] = _side_by_side(slices)
        else:
            joined[key] = _stacked(slices)
    return joined


def _side_by_side(slices: list[StoredTensor]) -> StoredTensor:
    shape = slices[0].shape[0], slices[0].columns * len(slices)
    return StoredTensor(shape, slices[0].format, lambda *rows: np.hstack([s.read(*rows) for s in slices]))


def _stacked(slices: list[StoredTensor]) -> StoredTensor:
    height, columns = slices[0].shape

    def read(start: int, stop: int) -> np.ndarray:
        tops = range(start // height * height, stop, height)
        parts = [slices[top // height].read(max(start - top, 0), min(stop - top, height)) for top in tops]
        return np.vstack(parts)

    return StoredTensor((height * len(slices), columns), slices[0].format, read)
