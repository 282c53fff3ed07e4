"""A model as its files hold it: everything described, no weight read yet."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error
from ..families.assembly import Shape, tensor_shapes
from ..model import Config
from ..quant.formats import BLOCK, Format, padded
from ..quant.tiles import Matrix
from ..system.files import Part
from ..system.mapping import MappedFile
from ..tokenizer import Tokenizer

CHUNK_WEIGHTS = 1 << 19  # converted at a time: memory stays small however large a tensor is


@dataclass
class StoredTensor:
    shape: tuple[int, ...]  # of a vector, a matrix, or a matrix for each expert
    format: Format
    # Rows start to stop as they are stored: (rows, bytes). A vector's rows are its elements, and each
    # expert's rows follow the last one's.
    read: Callable[[int, int], np.ndarray]
    tiled: Matrix | None = None  # if the file has it in the kernels' order

    @classmethod
    def in_file(cls, path: Path, offset: int, shape: tuple[int, ...], format: Format) -> StoredTensor:
        """Stored row by row from an offset on. Reading copies, so the file's pages stay out of our memory."""

        def read(start: int, stop: int) -> np.ndarray:
            rows = np.empty((stop - start, tensor.row_bytes), np.uint8)
            with path.open("rb") as file:
                file.seek(offset + start * tensor.row_bytes)
                if file.readinto(rows.data) < rows.size:
                    raise Error("the file has shrunk since it was opened")
            return rows

        tensor = cls(shape, format, read)
        return tensor

    @classmethod
    def in_memory(cls, rows: np.ndarray, shape: tuple[int, ...], format: Format) -> StoredTensor:
        return cls(shape, format, lambda start, stop: rows[start:stop])

    @property
    def columns(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1] or self.shape)

    @property
    def height(self) -> int:
        """The rows of one matrix."""
        return (self.shape[:-1] or self.shape)[-1]

    @property
    def row_bytes(self) -> int:
        return self.format.row_bytes(self.columns)

    def values(self, start: int, stop: int) -> np.ndarray:
        """(rows, columns), float32"""
        return self.format.decode(self.read(start, stop))[:, : self.columns]

    def array(self) -> np.ndarray:
        """All of it, as float32."""
        return self.values(0, self.rows).reshape(self.shape)

    def chunks(self) -> list[tuple[int, int]]:
        """Ranges of rows, in whole tiles of one matrix."""
        height, step = self.height, padded(max(1, CHUNK_WEIGHTS // max(1, self.columns)))
        starts = product(range(0, self.rows, height), range(0, height, step))
        return [(first + start, first + min(start + step, height)) for first, start in starts]

    def parts(self) -> list[Part]:
        """For a file that stores it row by row."""
        return [Part((b - a) * self.row_bytes, partial(self.read, a, b)) for a, b in self.chunks()]


type Tensors = dict[str, StoredTensor]


@dataclass
class Checkpoint:
    kind: str  # the file format, for people
    files: list[Path]
    config: Config
    tensors: Tensors
    tokenizer: Tokenizer
    stop_ids: list[int]
    # Not used by generation, but part of the model: it must survive a conversion.
    metadata: dict[str, Any] = field(default_factory=dict)
    mapped: MappedFile | None = None  # the file, if kernels read the weights from it in place
    checksummed: np.ndarray | None = None  # that file's weights, and their checksum after them

    def __post_init__(self) -> None:
        """Kernels check no bounds, so no checkpoint exists whose parts disagree."""
        check_tensors(tensor_shapes(self.config), self.tensors)
        if scaling := self.config.rope_scaling:
            self.config = replace(self.config, seq_len=scaling.stretched(self.config.seq_len))
        self.tensors = {name: self.tensors[name] for name, _ in tensor_shapes(self.config)}
        tokens, rows = self.tokenizer.vocab_size, self.config.vocab_size
        if not 0 < tokens <= rows:
            raise Error(f"wrong tokenizer: it has {tokens} tokens, but the model has {rows}")
        ends = [self.tokenizer.named_tokens.get(name) for name in ("bos_token", "eos_token")]
        for spelling in self.tokenizer.unembedded:
            if spelling in ends or spelling in str(self.metadata.get("chat_template")):
                raise Error(f"prompts or replies need {spelling!r:.60}, but the embedding has no row for it")

    def with_template(self, template: str | None) -> Checkpoint:
        return replace(self, metadata=self.metadata | {"chat_template": template}) if template else self

    def ending_ids(self) -> list[int]:
        """Where generation stops: at the file's `stop_ids`, and at the tokens that are spelled as an end."""
        return sorted({*self.stop_ids, *self.tokenizer.end_ids()})

    def suppressed_ids(self) -> list[int]:
        """Never to be generated, such as the tokens that stand for an image."""
        settings = self.metadata.get("generation_config")
        listed = settings.get("suppress_tokens") if isinstance(settings, dict) else None
        return valid_ids(listed, self.tokenizer) if isinstance(listed, list) else []


def check_tensors(shapes: Iterable[tuple[str, Shape]], tensors: Tensors) -> None:
    unexpected = set(tensors)
    for name, shape in shapes:
        if (tensor := tensors.get(name)) is None:
            raise Error(f"the tensor {name} is missing")
        if tensor.shape != shape:
            raise Error(f"the tensor {name} is {tensor.shape}, but the config makes it {shape}")
        whole_blocks = tensor.format.columns == BLOCK or tensor.columns % tensor.format.columns == 0
        if tensor.format.quantized and not (len(shape) > 1 and whole_blocks):
            raise Error(f"the tensor {name} is {shape}, which does not fit blocks of {tensor.format.name}")
        unexpected.remove(name)
    if unexpected:
        raise Error(f"the tensor {min(unexpected)!r} has no place in this model")


def tied_if_equal(config: Config, tensors: Tensors) -> Config:
    """Drop a classifier that only repeats the embedding."""
    a, b = tensors["token_embedding"], tensors.get("classifier")
    if b and a.format is b.format and all(np.array_equal(a.read(*c), b.read(*c)) for c in a.chunks()):
        del tensors["classifier"]
    return replace(config, tied_classifier="classifier" not in tensors)


def valid_id(token: Any, tokenizer: Tokenizer) -> int | None:
    """A special id from a file, or None if the file's value is no token."""
    return token if type(token) is int and 0 <= token < tokenizer.vocab_size else None


def valid_ids(tokens: list[Any], tokenizer: Tokenizer) -> list[int]:
    return sorted({token for token in tokens if valid_id(token, tokenizer) is not None})
