"""Between another format's tensors and ours: their names, and which rows RoPE turns together."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..families import FAMILIES
from ..families.assembly import tensor_shapes
from ..model import Config
from .checkpoint import Tensors, check_tensors

# Tables that older code saved along with the weights, and that follow from the config.
_DERIVED = re.compile(r"(^|\.)(rotary_emb\.inv_freq|rope\.freqs|freqs_(cos|sin)|attention\.mask)$")


@dataclass(frozen=True)
class Naming:
    format: str  # a field of `Names`
    half_split: bool  # RoPE turns rows j and j + head_size / 2 together, where we turn 2j and 2j + 1

    def key(self, name: str, family: str = "llama") -> str:
        names = FAMILIES[family].tensor_names
        return ".".join(x if x.isdigit() else getattr(names[x], self.format) for x in name.split("."))

    def to_ours(self, config: Config, stored: Tensors) -> Tensors:
        stored = {key: tensor for key, tensor in stored.items() if not _DERIVED.search(key)}
        check_tensors(config, stored, key := partial(self.key, family=config.family))
        tensors = {name: stored[key(name)] for name, _ in tensor_shapes(config)}
        return self._paired(config, tensors, (2, config.head_size // 2))

    def from_ours(self, config: Config, tensors: Tensors) -> Tensors:
        tensors = self._paired(config, tensors, (config.head_size // 2, 2))
        return {self.key(name, config.family): tensor for name, tensor in tensors.items()}

    def _paired(self, config: Config, tensors: Tensors, grid: tuple[int, int]) -> Tensors:
        return tensors | {
            name: replace(tensor, read=_transposing_heads(tensor.read, grid), tiled=None)
            for name, tensor in tensors.items()
            if self.half_split and FAMILIES[config.family].tensor_names[name.rpartition(".")[2]].turned
        }


def _transposing_heads(read: Callable[..., np.ndarray], grid: tuple[int, int]) -> Callable[..., np.ndarray]:
    """Lay each head's rows out in a grid, and take them column by column. Quantised rows move as well."""
    head_size = grid[0] * grid[1]

    def read_transposed(start: int, stop: int) -> np.ndarray:
        first, last = start // head_size, -(-stop // head_size)
        heads = read(first * head_size, last * head_size).reshape(last - first, *grid, -1)
        rows = np.ascontiguousarray(heads.swapaxes(1, 2)).reshape((last - first) * head_size, -1)
        return rows[start % head_size :][: stop - start]

    return read_transposed


META, HUGGING_FACE = Naming("meta", half_split=False), Naming("hf", half_split=True)
