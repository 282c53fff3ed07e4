"""Decide which device computes each node, and cut the graph where that changes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..graph.pruning import keep_wanted_early
from ..graph.recording import Node, Tensor
from ..quant.formats import aligned_zeros, padded
from .fusing import count_readers
from .interface import Crossing, Device


class Split(NamedTuple):
    """Consecutive nodes on one device. It starts by receiving tensors from others, and ends by sending."""

    device: Device
    nodes: list[Node]


@dataclass
class Placement:
    devices: list[Device]  # in order of preference. The last is the CPU, which can do everything
    homes: dict[int, Device]  # where each weight and each layer's cache lives, by its `id`

    def steps(self, nodes: list[Node], result: Tensor, capacity: int) -> list[Split]:
        """What a step runs: the nodes pruned, cut, and then fused or taken apart as their devices like."""
        splits = self.cut(keep_wanted_early(nodes), result, capacity)
        readers = count_readers([node for split in splits for node in split.nodes])
        return [Split(device, device.optimized(own, readers)) for device, own in splits]

    def cut(self, nodes: list[Node], result: Tensor, capacity: int) -> list[Split]:
        placed = groupby(zip(self._choose(nodes), nodes, strict=True), lambda pair: pair[0])
        splits = [Split(device, [node for _, node in run]) for device, run in placed]
        makers = {node.output: (split, node) for split in splits for node in split.nodes}
        cpu = self.devices[-1]
        if splits[-1].device is not cpu:
            splits.append(Split(cpu, []))  # to receive the result

        crossings: dict[Tensor, Crossing] = {}
        present = {(x, split.device) for x, (split, _) in makers.items()}
        for split in splits:
            needed = [x for node in split.nodes for x in node.tensors]
            needed += [result] if split is splits[-1] else []
            missing = [x for x in dict.fromkeys(needed) if (x, split.device) not in present]
            present |= {(x, split.device) for x in missing}
            for x in missing:
                if x not in crossings:  # sent once, for all the devices that read it
                    (_, source), maker = makers[x]
                    crossings[x], nothing = _crossing(x, capacity), Tensor(0, x.wanted_only)
                    name, layer = f"{maker.name}_sent", source[-1].layer
                    source.append(Node("send", nothing, (x, crossings[x]), name=name, layer=layer))
            layer = split.nodes[0].layer if split.nodes else None
            split.nodes[:0] = [
                Node("receive", x, (crossings[x],), name=f"{makers[x][1].name}_received", layer=layer)
                for x in missing
            ]
        return splits

    def _choose(self, nodes: list[Node]) -> Iterator[Device]:
        """A node runs where its weights live. One that has none stays with the node before, saving a cut."""
        device = self.devices[0]
        for node in nodes:
            home = next((self.homes[id(x)] for x in node.inputs if id(x) in self.homes), device)
            able = (choice for choice in (home, *self.devices) if choice.supports(node))
            yield (device := next(able))


def _crossing(x: Tensor, capacity: int) -> Crossing:
    return Crossing(aligned_zeros(capacity * padded(x.width) * 4).view(np.float32).reshape(capacity, -1))
