"""Our own `.bin`: a header, then tensors in the kernels' order. `docs/bin-format.md` specifies it."""

import json
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error
from ..files import map_file
from ..model import Config
from ..quant import F32, FORMATS, Format, Matrix, padded
from ..tokenizer import KINDS
from .checkpoint import Checkpoint, StoredTensor, tensor_shapes, valid_id, valid_ids
from .diagnose import check_size
from .tokenizer_files import fitting_tokenizer

MAGIC = b"LLAMAPY\0"
VERSION = 1
PREFIX = struct.Struct("<8sII")  # magic, version, the header's length
ALIGNMENT = 64
LAYOUTS = {1: "flat", 2: "tiles32x32"}  # by a tensor's number of axes

Chunk = bytes | memoryview


def read(path: Path, head: bytes, tokenizer_path: Path | None) -> Checkpoint:
    if len(head) < PREFIX.size:
        raise Error("the file is truncated inside its header; download it again")
    _, version, length = PREFIX.unpack_from(head)
    if version != VERSION:
        raise Error(
            f"this is version {version} of the .bin format, and only {VERSION} is known; upgrade llamapy"
        )
    file = map_file(path)
    if len(file) < PREFIX.size + length:
        raise Error("the file is truncated inside its header; download it again")
    start = padded(PREFIX.size + length, ALIGNMENT)
    try:
        header = json.loads(file[PREFIX.size :][:length].tobytes())
        check_size(path, start + header["size"])
        return _checkpoint(path, header, file[start:], tokenizer_path)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Error(f"the header is damaged ({type(error).__name__}: {str(error)[:80]})") from None


def _checkpoint(
    path: Path, header: dict[str, Any], data: np.ndarray, tokenizer_path: Path | None
) -> Checkpoint:
    def section(offset: int, size: int) -> np.ndarray:
        if offset % ALIGNMENT or not 0 <= offset < offset + size <= len(data):
            raise ValueError(f"{size} bytes at {offset} are not a section of the file")
        return data[offset : offset + size]

    def tensor(entry: dict[str, Any]) -> StoredTensor:
        shape, format = tuple(entry["shape"]), FORMATS[entry["format"]]
        if entry["layout"] != LAYOUTS[len(shape)] or (len(shape) == 1 and format is not F32):
            raise ValueError(f"unknown layout {entry['layout']!r} of {format.name}")
        stored = section(entry["offset"], format.nbytes(shape))
        if len(shape) == 1:
            return StoredTensor(shape, F32, lambda start, stop: stored.view(np.float32)[start:stop])
        matrix = Matrix(format, shape, stored)
        return StoredTensor(shape, format, matrix.rows, matrix)

    config, entry = Config(**header["config"]), header["tokenizer"]
    tensors = {name: tensor(described) for name, described in header["tensors"].items()}
    if tokenizer_path:
        tokenizer = fitting_tokenizer([tokenizer_path], config.vocab_size)
    else:
        tokenizer = KINDS[entry["kind"]](section(entry["offset"], entry["size"]).tobytes())
    tokenizer.bos_id, tokenizer.eos_id = (valid_id(entry[key], tokenizer) for key in ("bos_id", "eos_id"))
    tokenizer.adds_bos = bool(entry["adds_bos"])
    stop_ids = valid_ids(header["stop_ids"], tokenizer)
    kind = f"llamapy version {VERSION}"
    return Checkpoint(kind, [path], config, tensors, tokenizer, stop_ids, dict(header["metadata"]))


def write(
    source: Checkpoint, formats: dict[str, Format], encode: Callable[[str], Iterable[Chunk]]
) -> Iterator[Chunk]:
    """A file's bytes, in order. `encode` gives a tensor's, in its format and layout."""
    tokenizer, tensors = source.tokenizer, {}
    size = len(tokenizer.data)
    for name, shape in tensor_shapes(source.config):
        offset = padded(size, ALIGNMENT)
        tensors[name] = {
            "format": formats[name].name,
            "shape": shape,
            "layout": LAYOUTS[len(shape)],
            "offset": offset,
        }
        size = offset + formats[name].nbytes(shape)
    settings = {key: getattr(tokenizer, key) for key in ("kind", "bos_id", "eos_id", "adds_bos")}
    header = {
        "config": asdict(source.config),
        "stop_ids": source.stop_ids,
        "metadata": source.metadata,
        "tokenizer": settings | {"offset": 0, "size": len(tokenizer.data)},
        "tensors": tensors,
        "size": size,
    }
    text = json.dumps(header).encode()
    yield PREFIX.pack(MAGIC, VERSION, len(text)) + text + bytes(-(PREFIX.size + len(text)) % ALIGNMENT)
    yield tokenizer.data
    size = len(tokenizer.data)
    for name, shape in tensor_shapes(source.config):
        yield bytes(-size % ALIGNMENT)
        yield from encode(name)
        size = formats[name].nbytes(shape)
