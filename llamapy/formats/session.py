"""One sequence's KV cache in a file. `docs/session-format.md` specifies it."""

import json
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, dataclass, fields
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128

from ..errors import Error
from ..families.assembly import extra_shapes, layer_shapes
from ..model import Config
from ..quant.formats import BLOCK, F16
from ..quant.tiles import Matrix, Weight, tile
from ..system.files import CHECKSUM, checksum_fits, sole_writer, write_atomically
from ..system.mapping import MappedFile
from ..system.nesting import check_nesting, parse_json
from .diagnose import about

MAGIC = b"LLAMAKV\0"
VERSION = 1
PREFIX = struct.Struct("<8sII")  # magic, version, the header's length
HASHED_AS_F16 = "q2_k", "q3_k", "iq", "tq", "mxfp4", "nvfp4"  # how those formats' names start
_REMEDY = "name another file, or delete this one"


@dataclass
class Header:
    model: str  # its `fingerprint`
    tokens: list[int]
    positions: list[int]
    first: int  # the slot that the data starts with; those before it are behind the sliding window
    edited: int | None  # as in `Sequence`
    messages: list[Any] | None  # of a chat


def fingerprint(config: Config, tensors: dict[str, Weight], as_f16: bool = False) -> str:
    """A hash of all that keys and values depend on. Saved sessions hold it, so it must never change.

    A session may also hold the hash of the same model with its `HASHED_AS_F16` matrices `as_f16`.
    """
    numbers = [config.n_heads, config.n_kv_heads, config.sliding_window or 0, config.norm_epsilon]
    # Not the frequencies themselves, whose last bits may depend on the machine.
    numbers += [config.rope_theta, config.rope.magnitude()]
    numbers += list(np.array(config.rope.divisors()).round(3)) if config.rope_scaling else []
    for own in astuple(config)[len(fields(Config)) :]:  # a family's further settings
        numbers += [len(own), *own] if isinstance(own, tuple) else [own or 0]
    hashed = xxh3_128(np.array(numbers, "<f4").data)
    layers = [f"layers.{i}.{x}" for i in range(config.n_layers) for x in sorted(layer_shapes(config, i))]
    last = ["final_norm"] if config.tied_classifier else ["final_norm", "classifier"]
    for tensor in map(tensors.__getitem__, ["token_embedding", *extra_shapes(config), *layers, *last]):
        if as_f16 and isinstance(tensor, Matrix) and tensor.format.name.startswith(HASHED_AS_F16):
            for start in range(0, tensor.shape[0], BLOCK):
                values = tensor.format.decode(tensor.rows(start, min(start + BLOCK, tensor.shape[0])))
                hashed.update(tile(F16, values.astype(np.float16).view(np.uint8)).data)
            continue
        stored = tensor.data if isinstance(tensor, Matrix) else np.ascontiguousarray(tensor, "<f4")
        hashed.update(stored.data)
    return hashed.hexdigest()


def read(path: Path, is_ours: Callable[[str], bool]) -> tuple[Header, np.ndarray, MappedFile]:
    """The header, the bytes of the keys and values, and the file in which those lie.

    `is_ours` tells whether a fingerprint is that of the model.
    """
    with about(path):
        if path.stat().st_size < PREFIX.size or not path.is_file():
            raise Error(f"this is not a session file; {_REMEDY}")
        file = MappedFile(path)
        magic, version, length = PREFIX.unpack_from(file.data.data)
        if magic != MAGIC:
            raise Error(f"this is not a session file; {_REMEDY}")
        if version != VERSION:
            raise Error(
                f"this is version {version} of sessions, and only {VERSION} is known; upgrade llamapy"
            )
        if not checksum_fits(file.data):
            raise Error(f"the session is truncated or damaged; {_REMEDY}")
        text, data = np.split(file.data[PREFIX.size : -CHECKSUM.size], [length])
        try:
            header = Header(**parse_json(text.tobytes()))
            _check(header)
        except ValueError, TypeError:
            raise Error(f"the session's header is damaged; {_REMEDY}") from None
        if not is_ours(header.model):
            raise Error(f"the session is of another model, or another quantisation of it; {_REMEDY}")
        return header, data, file


def _check(header: Header) -> None:
    numbers = [*header.tokens, *header.positions, header.first, header.edited or 0]
    if not (
        type(header.tokens) is type(header.positions) is list
        and all(type(number) is int and number >= 0 for number in numbers)
        and header.first <= len(header.tokens) == len(header.positions)
        and all(a < b for a, b in pairwise(header.positions))
        and all(slot == position for slot, position in enumerate(header.positions[: header.edited]))
    ):
        raise ValueError


def write(path: Path, header: Header, slots: Iterable[np.ndarray], is_ours: Callable[[str], bool]) -> None:
    """Replaces only an intact session of the same model, and a conversation only with another."""
    if path.exists() and read(path, is_ours)[0].messages and header.messages is None:
        raise Error(f"{path}: this session holds a conversation, which would be lost; {_REMEDY}")
    try:
        check_nesting(vars(header))  # or it could not be read again
        text = json.dumps(vars(header)).encode()
    except (TypeError, ValueError) as error:
        raise Error(f"the messages cannot be saved as JSON ({error})") from None

    def chunks() -> Iterator[bytes]:
        checksum = xxh3_128()
        for chunk in chain([PREFIX.pack(MAGIC, VERSION, len(text)), text], (s.tobytes() for s in slots)):
            checksum.update(chunk)
            yield chunk
        yield checksum.digest()

    with about(path), lock(path) if header.messages else nullcontext():
        write_atomically({path: chunks()}, private=True)


def lock(path: Path) -> AbstractContextManager[None]:
    """A chat holds this while it runs, or its next save would wipe out what another had added."""
    return sole_writer(path, "another chat")
