"""A model as its files hold it: everything described, no weight read yet."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error
from ..model import Config
from ..quant import Format, Matrix
from ..tokenizer import Tokenizer


@dataclass
class StoredTensor:
    shape: tuple[int, ...]
    format: Format
    read: Callable[[int, int], np.ndarray]  # rows (or a vector's elements) start to stop, as floats
    tiled: Matrix | None = None  # if the file has it in the kernels' order


@dataclass
class Checkpoint:
    kind: str  # the file format, for people
    files: list[Path]
    config: Config
    tensors: dict[str, StoredTensor]
    tokenizer: Tokenizer
    stop_ids: list[int]
    # Not used by generation, but part of the model: it must survive a conversion.
    metadata: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Kernels check no bounds, so no checkpoint exists whose parts disagree."""
        unexpected = set(self.tensors)
        for name, shape in tensor_shapes(self.config):
            if name not in self.tensors:
                raise Error(f"the tensor {name} is missing")
            if self.tensors[name].shape != shape:
                raise Error(
                    f"the tensor {name} is {self.tensors[name].shape}, but the config makes it {shape}"
                )
            unexpected.remove(name)
        if unexpected:
            raise Error(f"the tensor {min(unexpected)!r} has no place in a LLaMA model")
        tokens, rows = self.tokenizer.vocab_size, self.config.vocab_size
        if not 0 < tokens <= rows:
            raise Error(f"wrong tokenizer: it has {tokens} tokens, but the model has {rows}")


def tensor_shapes(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Every tensor of a model, in the order in which the forward pass reads them."""
    yield "token_embedding", (config.vocab_size, config.dim)
    for index in range(config.n_layers):
        for name, shape in config.layer_shapes().items():
            yield f"layers.{index}.{name}", shape
    yield "final_norm", (config.dim,)
    if not config.tied_classifier:
        yield "classifier", (config.vocab_size, config.dim)


def valid_id(token: Any, tokenizer: Tokenizer) -> int | None:
    """A special id from a file, or None if the file's value is no token."""
    return token if type(token) is int and 0 <= token < tokenizer.vocab_size else None


def valid_ids(tokens: list[Any], tokenizer: Tokenizer) -> list[int]:
    return sorted({token for token in tokens if valid_id(token, tokenizer) is not None})
