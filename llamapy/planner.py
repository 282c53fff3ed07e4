"""Give a graph's tensors places in one arena. Those whose lives do not overlap share memory."""

from dataclasses import dataclass

from .graph.nodes import Node, Tensor
from .quant.formats import padded


@dataclass
class Plan:
    """Counted in floats for each token: multiply by the batch's capacity to get the arena's offsets."""

    places: dict[Tensor, range]
    size: int


def plan_buffers(nodes: list[Node]) -> Plan:
    last_use = {x: index for index, node in enumerate(nodes) for x in node.tensors}
    places: dict[Tensor, range] = {}
    alive: list[Tensor] = []
    for index, node in enumerate(nodes):
        if node.output not in places:
            width, start = padded(node.output.width) * node.output.repeats, 0
            for taken in sorted((places[x] for x in alive), key=lambda place: place.start):
                if start + width <= taken.start:  # the first gap that is wide enough
                    break
                start = taken.stop
            places[node.output] = range(start, start + width)
            alive.append(node.output)
        # Free the tensors that no later node reads. One that no node reads at all is a result, and stays.
        alive = [x for x in alive if x.width and last_use.get(x, len(nodes)) > index]
    return Plan(places, max(place.stop for place in places.values()))
