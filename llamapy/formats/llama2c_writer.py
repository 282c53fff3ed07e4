"""Writing llama2.c's `.bin` files and their `tokenizer.bin`, for the models that they can describe."""

import math
import struct
from functools import partial

import numpy as np

from ..errors import Error
from ..families import FAMILIES
from ..model import Config
from ..quant.formats import F32
from ..system.files import Part
from ..tokenizer import tokenizer_bin
from .checkpoint import Checkpoint, StoredTensor
from .llama2c import MAGIC, order


def write(version: int, source: Checkpoint) -> tuple[list[Part], bytes]:
    """The model and its tokenizer. The tensors must be f32."""
    config, lost = source.config, _lost(source)
    try:
        tokenizer = tokenizer_bin.serialize(source.tokenizer.vocabulary())
    except Error as error:
        lost.append(str(error))
    if lost:
        raise Error(f"llama2.c's format cannot hold {'; '.join(lost)}. Use --format bin")

    # runq.c misreads groups that cross the end of a row.
    group_size = math.gcd(64, config.dim, config.hidden_dim) if version == 2 else 0
    sizes = config.dim, config.hidden_dim, config.n_layers, config.n_heads, config.n_kv_heads
    if version:
        rest = config.vocab_size, config.seq_len, config.tied_classifier, group_size
        header = (MAGIC + struct.pack("<8i?i", version, *sizes, *rest)).ljust(256, b"\0")
    else:
        signed_size = config.vocab_size if config.tied_classifier else -config.vocab_size
        header = struct.pack("<7i", *sizes, signed_size, config.seq_len)

    parts = [Part.of(header)]
    for name in order(version, config):
        if name == "rope":
            parts += [part for function in (np.cos, np.sin) for part in _rope_table(config, function).parts()]
        elif group_size and len(source.tensors[name].shape) == 2:
            parts += _quantized(source.tensors[name], group_size)
        else:
            parts += source.tensors[name].parts()
    return parts, tokenizer


def _lost(source: Checkpoint) -> list[str]:
    """Where the model is not what run.c assumes."""
    config, tokenizer, family = source.config, source.tokenizer, FAMILIES[source.config.family]
    template = str(source.metadata.get("chat_template") or "")
    differences = {
        f"the RoPE base {config.rope_theta:g}": config.rope_theta != 10000,
        "RoPE scaling": config.rope_scaling is not None,
        f"the norm epsilon {config.norm_epsilon:g}": abs(config.norm_epsilon - 1e-5) > 1e-11,
        f"the head size {config.head_size}": config.head_size * config.n_heads != config.dim,
        f"the {family.extras}": family.extras,
        "the sliding window": (config.sliding_window or config.seq_len) < config.seq_len,
        "the special token ids": (tokenizer.bos_id, tokenizer.eos_id) != (1, 2)
        or {*source.stop_ids} - {1, 2},
        "prompts without BOS": not tokenizer.adds_bos,
        "embedding rows that have no token": tokenizer.vocab_size < config.vocab_size,
        "the chat template": template and "<<SYS>>" not in template,  # run.c has Llama 2's built in
    }
    return [what for what, differs in differences.items() if differs]


def _rope_table(config: Config, function: np.ufunc) -> StoredTensor:
    """Version 0 has cosines and sines. run.c only steps over them."""

    def read(start: int, stop: int) -> np.ndarray:
        angles = np.outer(np.arange(start, stop, dtype=np.float32), config.rope.frequencies())
        return function(angles).view(np.uint8)

    return StoredTensor((config.seq_len, config.head_size // 2), F32, read)


def _quantized(tensor: StoredTensor, group_size: int) -> list[Part]:
    """All the codes, then all the scales."""

    def rounded(start: int, stop: int, which: int) -> np.ndarray:
        groups = tensor.values(start, stop).reshape(-1, group_size)
        scales = np.abs(groups).max(axis=1, keepdims=True) / np.float32(127)
        return scales if which else np.rint(groups / np.where(scales == 0, 1, scales)).astype(np.int8)

    return [
        Part((stop - start) * tensor.columns * size // group_size, partial(rounded, start, stop, which))
        for which, size in enumerate((group_size, 4))  # the bytes that a group has of each
        for start, stop in tensor.chunks()
    ]
