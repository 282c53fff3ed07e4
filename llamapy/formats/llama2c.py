"""llama2.c's `.bin` files, versions 0, 1 and 2."""

import math
import struct
from functools import partial
from pathlib import Path

import numpy as np

from ..errors import Error
from ..model import Config
from ..quant import F32
from ..tokenizer import Tokenizer
from .checkpoint import Checkpoint, StoredTensor, valid_ids
from .diagnose import check_size
from .tokenizer_files import fitting_tokenizer

MAGIC = b"24ka"  # "ak42" as a little-endian integer

# A file has every layer's tensor of one kind, then every layer's of the next.
_ATTENTION, _FEED_FORWARD = ["wq", "wk", "wv", "wo"], ["w1", "w2", "w3"]
_ORDER_0 = [
    "token_embedding",
    "attention_norm",
    *_ATTENTION,
    "ffn_norm",
    *_FEED_FORWARD,
    "final_norm",
    "rope",
]
_ORDER_1 = ["attention_norm", "ffn_norm", "final_norm", "token_embedding", *_ATTENTION, *_FEED_FORWARD]


def recognises(head: bytes) -> bool:
    """Version 0 has no magic, only seven integers that must make sense."""
    if head.startswith(MAGIC):
        return True
    if len(head) < 28:
        return False
    dim, hidden_dim, layers, heads, kv_heads, vocab_size, seq_len = struct.unpack_from("<7i", head)
    sizes = dim, hidden_dim, layers, heads, kv_heads, abs(vocab_size), seq_len
    return all(0 < size < 2**24 for size in sizes) and dim % heads == 0 and heads % kv_heads == 0


def read(path: Path, head: bytes, tokenizer_path: Path | None) -> Checkpoint:
    version, config, group_size = _read_header(head)
    layer_shapes, table = config.layer_shapes(), (config.vocab_size, config.dim)
    shapes = layer_shapes | {"token_embedding": table, "classifier": table, "final_norm": (config.dim,)}
    shapes["rope"] = config.seq_len, config.head_size  # cosines and sines, which we compute instead
    order = (_ORDER_1 if version else _ORDER_0) + ([] if config.tied_classifier else ["classifier"])

    # Version 2 has int8 matrices, each followed by a scale for every `group_size` of its values.
    groups = {kind: group_size if len(shapes[kind]) == 2 else 0 for kind in order}
    sizes = {kind: _stored_size(math.prod(shapes[kind]), groups[kind]) for kind in order}
    offset = 256 if version else 28
    check_size(path, offset + sum(sizes[k] * (config.n_layers if k in layer_shapes else 1) for k in order))

    tensors = {}
    for kind in order:
        for name in (
            [f"layers.{i}.{kind}" for i in range(config.n_layers)] if kind in layer_shapes else [kind]
        ):
            reader = partial(_read_rows, path, offset, shapes[kind], groups[kind])
            tensors[name] = StoredTensor(shapes[kind], F32, reader)
            offset += sizes[kind]
    tensors.pop("rope", None)

    tokenizer = _find_tokenizer(path, tokenizer_path, config.vocab_size)
    # These models were trained on texts that only BOS separates, so BOS is how they end one.
    stop_ids = valid_ids([tokenizer.bos_id, tokenizer.eos_id], tokenizer)
    kind = f"llama2.c version {version}"
    return Checkpoint(kind, [path], config, tensors, tokenizer, stop_ids, {"origin": "llama2.c"})


def _read_header(head: bytes) -> tuple[int, Config, int]:
    if head.startswith(MAGIC):
        if len(head) < 256:
            raise Error("the file is truncated inside its header; download it again")
        version, *sizes, tied, group_size = struct.unpack_from("<8i?i", head, 4)
        if version not in (1, 2):
            raise Error(f"this is llama2.c's version {version}, but only 0, 1 and 2 are known")
        if version == 2 and group_size <= 0:
            raise Error(f"the header is damaged: its group size is {group_size}")
    else:
        version, group_size, sizes = 0, 0, list(struct.unpack_from("<7i", head))
        tied, sizes[5] = sizes[5] > 0, abs(sizes[5])  # the vocabulary size's sign tells
    dim, hidden_dim, layers, heads, kv_heads, vocab_size, seq_len = sizes
    config = Config(dim, hidden_dim, layers, heads, kv_heads, dim // max(heads, 1), vocab_size, seq_len, tied)
    return version, config, group_size if version == 2 else 0


def _stored_size(count: int, group_size: int) -> int:
    if group_size and count % group_size:
        raise Error(
            f"the header is damaged: groups of {group_size} do not divide a matrix of {count} weights"
        )
    return count + 4 * count // group_size if group_size else 4 * count


def _read_rows(
    path: Path, offset: int, shape: tuple[int, ...], group_size: int, start: int, stop: int
) -> np.ndarray:
    width = math.prod(shape[1:])
    first, last = start * width, stop * width
    if not group_size:
        return np.fromfile(path, "<f4", last - first, offset=offset + 4 * first).reshape(-1, *shape[1:])
    # Groups run through the flattened matrix, and may cross the end of a row.
    first_group, last_group = first // group_size, -(-last // group_size)
    groups = last_group - first_group
    codes = np.fromfile(path, np.int8, groups * group_size, offset=offset + first_group * group_size)
    scales = np.fromfile(path, "<f4", groups, offset=offset + math.prod(shape) + 4 * first_group)
    values = codes.reshape(groups, group_size) * scales[:, None]
    return values.ravel()[first % group_size :][: last - first].reshape(-1, width)


def _find_tokenizer(model: Path, given: Path | None, vocab_size: int) -> Tokenizer:
    names = "tokenizer.bin", f"tok{vocab_size}.bin", "tokenizer.model"
    places = [*(model.with_name(name) for name in names), Path("tokenizer.bin")]
    if found := [given] if given else [place for place in places if place.exists()]:
        return fitting_tokenizer(found, vocab_size)
    raise Error(f"no tokenizer found at {', '.join(map(str, dict.fromkeys(places)))}; name one with -z")
