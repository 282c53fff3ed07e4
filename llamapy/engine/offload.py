"""Where a model's weights live, when some of its layers are on another device than the CPU."""

from dataclasses import replace
from typing import Any, NamedTuple

from ..backends.cpu.backend import Cpu
from ..backends.interface import Device
from ..backends.splitting import Placement
from ..kv_cache.pages import KVCache
from ..model import TransformerWeights


class Offload(NamedTuple):
    """The last layers, and the classifier after them, so that a step changes devices only once."""

    device: Device
    layers: int


def placed(
    weights: TransformerWeights, cache: KVCache, threads: int, offload: Offload | None
) -> tuple[TransformerWeights, Placement]:
    """The weights to record the graph with, and their homes."""
    cpu = Cpu(threads)
    if not (offload and offload.layers):
        return weights, Placement([cpu], {})
    # A tied classifier becomes an object of its own, which can live elsewhere than the embedding table.
    weights = replace(weights, classifier=replace(weights.classifier))
    first = len(weights.layers) - offload.layers
    homes: dict[int, Device] = {id(weights.token_embedding): cpu if first else offload.device}
    homes |= dict.fromkeys([id(weights.final_norm), id(weights.classifier)], offload.device)
    for layer, pages in zip(weights.layers, cache.layers, strict=True):
        own: list[Any] = [pages, *(weight for weight in vars(layer).values() if weight is not None)]
        homes |= dict.fromkeys(map(id, own), cpu if pages.index < first else offload.device)
    return weights, Placement([offload.device, cpu], homes)
