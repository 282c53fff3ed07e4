"""Our own `.bin`: a header, then tensors in the kernels' order. `docs/bin-format.md` specifies it."""

import json
import struct
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error
from ..families import FAMILIES, identified
from ..graph.rope_scaling import RopeScaling
from ..quant.formats import F32, FORMATS, padded
from ..quant.tiles import Matrix, tile
from ..system.files import CHECKSUM, CHECKSUM_START, Part
from ..system.mapping import MappedFile
from ..system.nesting import parse_json
from ..tokenizer import KINDS
from .checkpoint import Checkpoint, StoredTensor, valid_id, valid_ids
from .diagnose import check_size
from .tokenizer_files import fitting_tokenizer

MAGIC = b"LLAMAPY\0"
VERSION = 1
PREFIX = struct.Struct("<8sII")  # magic, version, the header's length
ALIGNMENT = 64
LAYOUTS = {1: "flat", 2: "tiles32x32", 3: "tiles32x32"}  # by a tensor's number of axes


def read(path: Path, head: bytes, tokenizer_path: Path | None) -> Checkpoint:
    if len(head) < PREFIX.size:
        raise Error("the file is truncated inside its header; download it again")
    _, version, length = PREFIX.unpack_from(head)
    if version != VERSION:
        raise Error(
            f"this is version {version} of the .bin format, and only {VERSION} is known; upgrade llamapy"
        )
    mapped = MappedFile(path)
    file = mapped.data
    if len(file) < PREFIX.size + length:
        raise Error("the file is truncated inside its header; download it again")
    start = padded(PREFIX.size + length, ALIGNMENT)
    try:
        header = parse_json(file[PREFIX.size :][:length].tobytes())
        check_size(path, start + header["size"])
        checkpoint = _checkpoint(path, header, file[start:], tokenizer_path)
        checksummed = file[start + header["checksum_from"] :] if "checksum_from" in header else None
        return replace(checkpoint, mapped=mapped, checksummed=checksummed)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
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
            return StoredTensor.in_memory(stored.reshape(-1, 4), shape, F32)
        matrix = Matrix(format, shape, stored)
        return StoredTensor(shape, format, matrix.rows, matrix)

    if scaling := header["config"].pop("rope_scaling", None):
        scaling = RopeScaling(**_with_tuples(scaling))
    if not (family := FAMILIES.get(header.get("family", "llama"))):
        raise Error(f"the family {header['family']!r:.40} is unknown; upgrade llamapy")
    config = family.config_type(
        **_with_tuples(header["config"]), rope_scaling=scaling or None, family=family.name
    )
    config, entry = identified(config), header["tokenizer"]
    tensors = {name: tensor(described) for name, described in header["tensors"].items()}
    if tokenizer_path:
        tokenizer = fitting_tokenizer([tokenizer_path], config.vocab_size)
    else:
        tokenizer = KINDS[entry["kind"]](section(entry["offset"], entry["size"]).tobytes())
    tokenizer.bos_id, tokenizer.eos_id = (valid_id(entry[key], tokenizer) for key in ("bos_id", "eos_id"))
    tokenizer.adds_bos = bool(entry["adds_bos"])
    named = entry.get("named_tokens", {})
    tokenizer.named_tokens = {name: None if text is None else str(text) for name, text in named.items()}
    stop_ids = valid_ids(header["stop_ids"], tokenizer)
    kind = f"llamapy version {VERSION}"
    return Checkpoint(kind, [path], config, tensors, tokenizer, stop_ids, dict(header["metadata"]))


def _with_tuples(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in settings.items()}


def write(source: Checkpoint) -> list[Part]:
    tokenizer, entries = source.tokenizer, {}
    parts, size = [Part.of(tokenizer.data), CHECKSUM_START], len(tokenizer.data)
    for name, tensor in source.tensors.items():
        offset, format, layout = padded(size, ALIGNMENT), tensor.format.name, LAYOUTS[len(tensor.shape)]
        entries[name] = {"format": format, "shape": tensor.shape, "layout": layout, "offset": offset}
        parts += [Part.of(bytes(offset - size)), *kernel_order(tensor)]
        size = offset + tensor.format.nbytes(tensor.shape)
    keys = "kind", "bos_id", "eos_id", "adds_bos", "named_tokens"
    settings = {key: getattr(tokenizer, key) for key in keys}
    header = {
        "config": (config := asdict(source.config)),
        "family": config.pop("family"),
        "stop_ids": source.stop_ids,
        "metadata": source.metadata,
        "tokenizer": settings | {"offset": 0, "size": len(tokenizer.data)},
        "tensors": entries,
        "checksum_from": len(tokenizer.data),
        "size": size + CHECKSUM.size,
    }
    text = json.dumps(header).encode()
    head = PREFIX.pack(MAGIC, VERSION, len(text)) + text
    return [Part.of(head + bytes(-len(head) % ALIGNMENT)), *parts, CHECKSUM]


def kernel_order(tensor: StoredTensor) -> list[Part]:
    """A vector flat, and a matrix in tiles."""

    def tiles(start: int, stop: int) -> np.ndarray:
        return tile(tensor.format, tensor.read(start, stop))

    if len(tensor.shape) == 1:
        return tensor.parts()
    size = tensor.format.nbytes
    return [Part(size((b - a, tensor.columns)), partial(tiles, a, b)) for a, b in tensor.chunks()]
