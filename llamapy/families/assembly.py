"""From a family's record to a model: the tensors that it needs, its layers, its KV cache and its graph."""

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any, get_args

from ..graph import Graph
from ..graph.nodes import PerStep
from ..kv_cache import CacheLayer
from ..model import Config, RunState, TransformerWeights
from ..quant.formats import F16, F32, Format
from ..quant.tiles import Matrix
from . import FAMILIES

type Shape = tuple[int, ...]


@lru_cache(maxsize=256)  # loading asks several times
def layer_shapes(config: Config, index: int) -> dict[str, Shape]:
    family = FAMILIES[config.family]
    sizes, (_, *weights) = vars(family.layer_config(config, index)), fields(family.layer_type(config, index))
    return {x.name: tuple(sizes[size] for size in get_args(x.type)[1:]) for x in weights}


def tensor_shapes(config: Config) -> Iterator[tuple[str, Shape]]:
    """Every tensor of a model, from the first layer to the last."""
    yield "token_embedding", (config.vocab_size, config.dim)
    for index in range(config.n_layers):
        for name, shape in layer_shapes(config, index).items():
            yield f"layers.{index}.{name}", shape
    yield "final_norm", (config.dim,)
    if not config.tied_classifier:
        yield "classifier", (config.vocab_size, config.dim)


def assemble_weights(config: Config, tensors: dict[str, Any]) -> TransformerWeights:
    family, layers = FAMILIES[config.family], []
    for index in range(config.n_layers):
        own = {name: tensors[f"layers.{index}.{name}"] for name in layer_shapes(config, index)}
        layers.append(family.layer_type(config, index)(family.layer_config(config, index), **own))
    classifier = tensors["token_embedding" if config.tied_classifier else "classifier"]
    if isinstance(classifier, Matrix):  # under its own name, a tied one can be on another device
        classifier = replace(classifier, name="classifier")
    return TransformerWeights(tensors["token_embedding"], layers, tensors["final_norm"], classifier)


def cache_layers(config: Config, weight_format: Format) -> list[CacheLayer]:
    # Attention reads f16 twice as fast as f32, and only f32 weights would gain from more precision.
    dtype, allows_bf16 = "f32" if weight_format is F32 else "f16", weight_format not in (F32, F16)
    layers = (FAMILIES[config.family].layer_config(config, index) for index in range(config.n_layers))
    return [
        CacheLayer(index, layer.kv_dim // layer.head_size, layer.head_size, dtype, layer.window, allows_bf16)
        for index, layer in enumerate(layers)
    ]


def record_graph(config: Config, weights: TransformerWeights, layers: list[CacheLayer]) -> Graph:
    """Run the forward pass once, on stand-ins for a step's lists. The last node's output is the logits."""
    graph, state = Graph(), RunState(PerStep.tokens, PerStep.positions, PerStep.wanted, layers)
    FAMILIES[config.family].forward(graph, config, weights, state)
    return graph
