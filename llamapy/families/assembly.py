"""From a family's record to a model: the tensors that it needs, its layers, its KV cache and its graph."""

import math
from collections.abc import Collection, Iterator
from dataclasses import fields, replace
from functools import lru_cache
from typing import Annotated, Any, get_args, get_origin

from ..graph import Graph
from ..graph.nodes import PerStep
from ..kv_cache import CacheLayer
from ..model import Config, RunState, TransformerWeights
from ..quant.formats import F16, F32, Format
from ..quant.tiles import Matrix
from . import FAMILIES

type Shape = tuple[int, ...]


def _declared(holder: type) -> dict[str, tuple[Any, ...]]:
    """A dataclass's weights, each with its type and then the names of its sizes."""
    return {x.name: get_args(x.type) for x in fields(holder) if get_origin(x.type) is Annotated}


def _shapes(holder: type, absent: Collection[str], *settings: Any) -> dict[str, Shape]:
    def size(name: str | int) -> int:
        return name if isinstance(name, int) else next(getattr(x, name) for x in settings if hasattr(x, name))

    shapes = {}
    for name, (kind, *sizes) in _declared(holder).items():
        if name not in absent:
            shape = tuple(map(size, sizes))
            shapes[name] = shape if kind is Matrix else (math.prod(shape),)  # whatever is no matrix is flat
    return shapes


@lru_cache(maxsize=256)  # loading asks several times
def layer_shapes(config: Config, index: int) -> dict[str, Shape]:
    family = FAMILIES[config.family]
    layer = family.layer_config(config, index)
    return _shapes(family.layer_type(config, index), family.absent(config, index), layer, config)


def extra_shapes(config: Config) -> dict[str, Shape]:
    """The tensors outside the layers that LLaMA does not have."""
    family = FAMILIES[config.family]
    return _shapes(family.weights_type, family.absent(config, None), config)


def tensor_shapes(config: Config) -> Iterator[tuple[str, Shape]]:
    """Every tensor of a model, from the first layer to the last."""
    yield "token_embedding", (config.vocab_size, config.dim)
    yield from extra_shapes(config).items()
    for index in range(config.n_layers):
        for name, shape in layer_shapes(config, index).items():
            yield f"layers.{index}.{name}", shape
    yield "final_norm", (config.dim,)
    if not config.tied_classifier:
        yield "classifier", (config.vocab_size, config.dim)


def assemble_weights(config: Config, tensors: dict[str, Any]) -> TransformerWeights:
    """An absent weight is None."""
    family, layers = FAMILIES[config.family], []
    for index in range(config.n_layers):
        layer_type = family.layer_type(config, index)
        own: dict[str, Any] = {name: tensors.get(f"layers.{index}.{name}") for name in _declared(layer_type)}
        layers.append(layer_type(family.layer_config(config, index), **own))
    classifier = tensors["token_embedding" if config.tied_classifier else "classifier"]
    if isinstance(classifier, Matrix):  # under its own name, a tied one can be on another device
        classifier = replace(classifier, name="classifier")
    extra = map(tensors.get, _declared(family.weights_type))
    return family.weights_type(tensors["token_embedding"], layers, tensors["final_norm"], classifier, *extra)


def cache_layers(config: Config, weight_format: Format) -> list[CacheLayer]:
    """For the layers that have keys and values of their own."""
    # Attention reads f16 twice as fast as f32, and only f32 weights would gain from more precision.
    dtype, allows_bf16 = "f32" if weight_format is F32 else "f16", weight_format not in (F32, F16)
    family = FAMILIES[config.family]
    owners = [index for index in range(config.n_layers) if family.cache_owner(config, index) == index]
    layers = {index: family.layer_config(config, index) for index in owners}
    return [
        CacheLayer(index, layer.kv_dim // layer.head_size, layer.head_size, dtype, layer.window, allows_bf16)
        for index, layer in layers.items()
    ]


def record_graph(config: Config, weights: TransformerWeights, layers: list[CacheLayer]) -> Graph:
    """Run the forward pass once, on stand-ins for a step's lists. The last node's output is the logits."""
    family, graph, by_index = FAMILIES[config.family], Graph(), {layer.index: layer for layer in layers}
    caches = [by_index[family.cache_owner(config, index)] for index in range(config.n_layers)]
    family.forward(
        graph, config, weights, RunState(PerStep.tokens, PerStep.positions, PerStep.wanted, caches)
    )
    return graph
