"""Between another format's tensors and ours: their names, how they are fused, and the order of their rows."""

import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import Error
from ..families import FAMILIES
from ..families.assembly import Shape, tensor_shapes
from ..families.llama import Names
from ..model import Config
from . import views
from .checkpoint import StoredTensor, Tensors, check_tensors

# Tables that older code saved along with the weights, and that follow from the config.
_DERIVED = re.compile(r"(^|\.)(rotary_emb\.inv_freq|rope\.freqs|freqs_(cos|sin)|attention\.mask)$")


@dataclass(frozen=True)
class Naming:
    format: str  # a field of `Names`
    half_split: bool  # RoPE turns rows j and j + head_size / 2 together, where we turn 2j and 2j + 1

    def key(self, name: str, family: str = "llama", present: Container[str] = ()) -> str:
        """The first spelling that is present, or else the usual one."""
        names = FAMILIES[family].tensor_names
        *path, own = (x if x.isdigit() else getattr(names[x], self.format) for x in name.split("."))
        keys = [".".join([*path, spelling]) for spelling in own.split("|")]
        return next((key for key in keys if key.replace("*", "0") in present), keys[0])

    def to_ours(self, config: Config, stored: Tensors) -> Tensors:
        places = self._places(config, stored)
        unused = {self.key(name, config.family) for name in _unused(config, places)}
        stored = {key: x for key, x in stored.items() if not (_DERIVED.search(key) or key in unused)}
        check_tensors((entry for place in places for entry in place.shapes(stored)), stored)
        tensors = {name: x for place in places for name, x in place.read(stored)}
        return {name: self._adjusted(config, name, x, inwards=True) for name, x in tensors.items()}

    def from_ours(self, config: Config, tensors: Tensors) -> Tensors:
        tensors = {name: self._adjusted(config, name, x, inwards=False) for name, x in tensors.items()}
        return {key: x for place in self._places(config) for key, x in place.written(tensors)}

    def edited(
        self, config: Config, tensors: Tensors, edits: dict[str, Callable[[StoredTensor], StoredTensor]]
    ) -> Tensors:
        """Those of our tensors that change, in float32, if each edit is made to the tensor that has its key
        in this format. An expert's matrix is given to an edit as (outputs, inputs)."""
        spellings = {re.sub(r"(?<=experts\.)\d+", "0", key) for key in edits}
        places = self._places(config, spellings, complete=False)
        changed: Tensors = {}
        unplaced = edits.keys() - {self.key(name, config.family) for name in _unused(config, places)}
        for place in (replace(x, transposes=False) for x in places if x.key.replace("*", "0") in spellings):
            own = {
                x: self._adjusted(config, x, views.widened(tensors[x]), inwards=False) for x in place.parts
            }
            stored = {key: edits[key](x) if key in edits else x for key, x in place.written(own)}
            changed |= {name: self._adjusted(config, name, x, inwards=True) for name, x in place.read(stored)}
            unplaced -= stored.keys()
        if unplaced:
            raise Error(f"the tensor {min(unplaced)!r} has no place in this model")
        return changed

    def _places(
        self, config: Config, stored: Container[str] | None = None, complete: bool = True
    ) -> list[Place]:
        """A damaged config may ask for millions of layers, so this stops at a tensor that is not stored,
        if the file should be `complete`."""
        places: dict[str, Place] = {}
        interleaves = self.format == "hf" and FAMILIES[config.family].hf_interleaves_experts
        for name, shape in tensor_shapes(config):
            key = self.key(name, config.family, stored or ())
            places.setdefault(key, Place(key, config, interleaves, {})).parts[name] = shape
            if complete and stored is not None and key.replace("*", "0") not in stored:
                break
        return list(places.values())

    def _adjusted(self, config: Config, name: str, tensor: StoredTensor, inwards: bool) -> StoredTensor:
        family = FAMILIES[config.family]
        if self.format == "hf" and family.hf_norms_lack_one and name.endswith("norm"):
            tensor = views.recomputed(tensor, tensor.shape, 1 if inwards else -1)
        if self.half_split and _names(config, name).turned:
            layer = family.layer_config(config, int(name.split(".")[1]))
            order, turned = np.arange(tensor.height).reshape(-1, layer.head_size), layer.rope.head_size
            halves = order[:, :turned].reshape(-1, 2, turned // 2)
            order[:, :turned] = halves.swapaxes(1, 2).reshape(-1, turned)
            tensor = views.picked(tensor, order.ravel() if inwards else order.ravel().argsort())
        return tensor


@dataclass
class Place:
    """Where a file keeps one of our tensors, or several that it fuses."""

    key: str
    config: Any
    interleaves: bool  # see `Family.hf_interleaves_experts`
    parts: dict[str, Shape]
    transposes: bool = True  # its experts' matrices, if it interleaves them

    def shapes(self, stored: Tensors) -> Iterator[tuple[str, Shape]]:
        """What the file should have."""
        shape = views.with_height(self._matrices[0], sum(self._heights))
        if "*" in self.key:
            yield from ((self.key.replace("*", str(expert)), shape[1:]) for expert in range(shape[0]))
        elif self._is_bias:
            yield self.key, shape[:2]
        elif self._is_transposed(stored.get(self.key)):
            yield self.key, (shape[0], shape[2], shape[1])
        else:
            yield self.key, shape

    def read(self, stored: Tensors) -> Iterator[tuple[str, StoredTensor]]:
        if "*" in self.key:
            whole = views.stacked([stored[key] for key, _ in self.shapes(stored)])
        elif self._is_bias:
            whole = views.recomputed(stored[self.key], (*stored[self.key].shape, 1))
        else:
            whole = stored[self.key]
            whole = views.transposed(whole) if self._is_transposed(whole) else whole
        if len(self.parts) == 1:
            parts = [whole]
        else:
            parts = [
                views.picked(whole, rows) for rows in np.split(self._order, np.cumsum(self._heights[:-1]))
            ]
        for (name, shape), part in zip(self.parts.items(), parts, strict=True):
            yield name, views.recomputed(part, shape) if self._is_bias else part

    def written(self, tensors: Tensors) -> Iterator[tuple[str, StoredTensor]]:
        """The inverse of `read`."""
        parts = [tensors[name] for name in self.parts]
        if self._is_bias:
            parts = list(map(views.recomputed, parts, self._matrices, strict=True))
        whole = parts[0] if len(parts) == 1 else views.picked(views.joined(parts), self._order.argsort())
        if "*" in self.key:
            yield from (
                (self.key.replace("*", str(i)), views.one_expert(whole, i)) for i in range(whole.shape[0])
            )
        elif self._is_bias:
            yield self.key, views.recomputed(whole, whole.shape[:2])
        else:
            yield self.key, views.transposed(whole) if self._is_transposed(whole) else whole

    @property
    def _is_bias(self) -> bool:
        return _names(self.config, next(iter(self.parts))).by_expert

    @property
    def _matrices(self) -> list[Shape]:
        """The parts' shapes. An expert's bias is fused as a matrix of one column would be."""
        if not self._is_bias:
            return list(self.parts.values())
        return [(self.config.n_experts, size // self.config.n_experts, 1) for (size,) in self.parts.values()]

    @property
    def _heights(self) -> list[int]:
        return [(shape[:-1] or shape)[-1] for shape in self._matrices]

    @property
    def _order(self) -> np.ndarray:
        """The file's row for each row of the parts, taken one part after the other."""
        rows = np.arange(sum(self._heights))
        return rows.reshape(-1, len(self.parts)).T.ravel() if self.interleaves else rows

    def _is_transposed(self, tensor: StoredTensor | None) -> bool:
        floats = tensor is not None and not tensor.format.quantized
        return self.interleaves and self.transposes and floats and len(self._matrices[0]) == 3


def fused_in_gguf(config: Config) -> list[list[str]]:
    """The names of all tensors. Those that GGUF keeps as one, and so in one format, are listed together."""
    return [list(place.parts) for place in Naming("gguf", half_split=False)._places(config)]


def _unused(config: Config, places: list[Place]) -> Iterator[str]:
    """A layer that reads another's cache may still have the weights to fill one of its own."""
    queries = (name for place in places for name in place.parts if name.endswith(".wq"))
    for index, name in enumerate(queries):
        if FAMILIES[config.family].cache_owner(config, index) != index:
            yield from (name.replace("wq", own) for own in ("wk", "wv", "k_norm"))


def _names(config: Config, name: str) -> Names:
    return FAMILIES[config.family].tensor_names[name.rpartition(".")[2]]


META, HUGGING_FACE = Naming("meta", half_split=False), Naming("hf", half_split=True)
