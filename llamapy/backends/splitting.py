"""Decide which device computes each node, and cut the graph where that changes."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..graph.nodes import Attends, Node, Tensor
from ..graph.pruning import keep_wanted_early
from ..quant.formats import aligned_zeros, padded
from .fusing import count_readers
from .interface import Device, Host, Receive, Send


class Split(NamedTuple):
    """Consecutive nodes on one device. It starts by receiving tensors from others, and ends by sending."""

    device: Device
    nodes: list[Node]


@dataclass
class Placement:
    host: Host
    gpu: Device | None = None
    on_host: Collection[str] = ()  # names of the weights and cache layers that the GPU does not get

    def steps(self, nodes: list[Node], capacity: int) -> list[Split]:
        """What a step runs: the nodes pruned, cut, and then fused or taken apart as their devices like."""
        splits = self.cut(keep_wanted_early(nodes), capacity)
        readers = count_readers([node for split in splits for node in split.nodes])
        return [Split(device, device.optimized(own, readers)) for device, own in splits]

    def cut(self, nodes: list[Node], capacity: int) -> list[Split]:
        placed = groupby(zip(self._choose(nodes), nodes, strict=True), lambda pair: pair[0])
        splits = [Split(device, [node for _, node in run]) for device, run in placed]
        makers = {node.output: (split, node) for split in splits for node in split.nodes}
        if splits[-1].device is not self.host:
            splits.append(Split(self.host, []))  # to receive the result

        sends: dict[Tensor, Send] = {}  # a tensor is sent once, for all the devices that read it
        present = {(x, split.device) for x, (split, _) in makers.items()}
        for split in splits:
            needed = [x for node in split.nodes for x in node.tensors]
            needed += [nodes[-1].output] if split is splits[-1] else []
            layer, receives = split.nodes[0].layer if split.nodes else None, []
            for x in [x for x in dict.fromkeys(needed) if (x, split.device) not in present]:
                present.add((x, split.device))
                (_, source), maker = makers[x]
                if x not in sends:
                    rows = aligned_zeros(capacity * padded(x.width) * 4).view(np.float32)
                    sends[x] = Send(Tensor(0, x.wanted_only), x, rows.reshape(capacity, -1))
                    sends[x].name, sends[x].layer = f"{maker.name}_sent", source[-1].layer
                    source.append(sends[x])
                receives.append(Receive(x, sends[x], name=f"{maker.name}_received", layer=layer))
            split.nodes[:0] = receives
        return splits

    def _choose(self, nodes: list[Node]) -> Iterator[Device]:
        """A node runs where its weights live. One that has none stays with the node before, saving a cut."""
        device = preferred = self.gpu or self.host
        for node in nodes:
            stored = [node.cache] if isinstance(node, Attends) else node.weights
            if stored and (name := getattr(stored[0], "name", "")):
                device = self.host if name in self.on_host else preferred
            yield (device := next(one for one in (device, preferred, self.host) if one.supports(node)))
