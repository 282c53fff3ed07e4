"""Reading llama2.c's `.bin` files, versions 0, 1 and 2."""

import math
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from ..errors import Error
from ..families.assembly import layer_shapes
from ..model import Config
from ..progress import notice
from ..quant.formats import F32
from .checkpoint import Checkpoint, StoredTensor, Tensors, valid_ids
from .diagnose import check_size
from .tokenizer_files import find_tokenizer

ORIGIN = "llama2.c"
MAGIC = b"24ka"  # "ak42" as a little-endian integer

# A file has every layer's tensor of one kind, then every layer's of the next.
_ATTENTION, _FEED_FORWARD = ["wq", "wk", "wv", "wo"], ["w1", "w2", "w3"]
_LAYERS_0 = ["attention_norm", *_ATTENTION, "ffn_norm", *_FEED_FORWARD]
_ORDER_0 = ["token_embedding", *_LAYERS_0, "final_norm", "rope"]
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


def order(version: int, config: Config) -> Iterator[str]:
    for kind in (_ORDER_1 if version else _ORDER_0) + ([] if config.tied_classifier else ["classifier"]):
        if kind in layer_shapes(config, 0):
            yield from (f"layers.{index}.{kind}" for index in range(config.n_layers))
        else:
            yield kind


def read(path: Path, head: bytes, tokenizer_path: Path | None) -> Checkpoint:
    version, config, group_size = _read_header(head)
    in_layers, table = layer_shapes(config, 0), (config.vocab_size, config.dim)
    shapes = in_layers | {"token_embedding": table, "final_norm": (config.dim,)}
    shapes |= {} if config.tied_classifier else {"classifier": table}
    shapes |= {} if version else {"rope": (config.seq_len, config.head_size)}  # which we compute instead

    # Version 2 has int8 matrices, each followed by a scale for every `group_size` of its values.
    groups = {kind: group_size if len(shape) == 2 else 0 for kind, shape in shapes.items()}
    sizes = {kind: _stored_size(math.prod(shape), groups[kind]) for kind, shape in shapes.items()}
    offset = 256 if version else 28
    total = offset + sum(size * (config.n_layers if kind in in_layers else 1) for kind, size in sizes.items())
    hint = ": a fork's format, or a download that resumed badly"
    if version == 0 and path.stat().st_size == total + sizes["token_embedding"]:
        hint = ": the rest would be a classifier, for which the vocabulary size must be negative"
    check_size(path, total, hint)
    if group_size and (config.hidden_dim % group_size or config.dim % group_size):
        notice(f"groups of {group_size} cross the ends of rows in this file, so runq.c would misread it")

    tensors = {}
    for name in order(version, config):
        kind = name.rpartition(".")[2]
        tensors[name] = StoredTensor.in_file(path, offset, shapes[kind], F32)
        if groups[kind]:
            tensors[name].read = partial(_read_groups, path, offset, shapes[kind], group_size)
        offset += sizes[kind]
    tensors.pop("rope", None)
    return checkpoint(f"llama2.c version {version}", path, config, tensors, tokenizer_path)


def checkpoint(
    kind: str, path: Path, config: Config, tensors: Tensors, tokenizer_path: Path | None
) -> Checkpoint:
    """Add what no file of llama2.c's says."""
    names = "tokenizer.bin", f"tok{config.vocab_size}.bin", "tokenizer.model"
    places = [*(path.with_name(name) for name in names), Path("tokenizer.bin")]
    tokenizer = find_tokenizer(tokenizer_path, places, config.vocab_size)
    # These models were trained on texts that only BOS separates, so BOS is how they end one.
    stop_ids = valid_ids([tokenizer.bos_id, tokenizer.eos_id], tokenizer)
    return Checkpoint(kind, [path], config, tensors, tokenizer, stop_ids, {"origin": ORIGIN})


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
        raise Error(f"the header is damaged: groups of {group_size} do not divide {count} weights")
    return count + 4 * count // group_size if group_size else 4 * count


def _read_groups(
    path: Path, offset: int, shape: tuple[int, ...], group_size: int, start: int, stop: int
) -> np.ndarray:
    """Version 2's rows, widened to f32."""
    width = shape[1]
    first, last = start * width, stop * width
    # Groups run through the flattened matrix, and may cross the end of a row.
    first_group, last_group = first // group_size, -(-last // group_size)
    groups = last_group - first_group
    codes = np.fromfile(path, np.int8, groups * group_size, offset=offset + first_group * group_size)
    scales = np.fromfile(path, "<f4", groups, offset=offset + math.prod(shape) + 4 * first_group)
    with np.errstate(all="ignore"):  # a damaged scale is reported when the values are used
        values = codes.reshape(groups, group_size) * scales[:, None]
    return values.ravel()[first % group_size :][: last - first].reshape(-1, width).view(np.uint8)
