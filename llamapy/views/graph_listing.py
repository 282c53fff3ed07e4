"""A graph and its memory plan, as a table or a Mermaid diagram."""

from itertools import groupby
from typing import Any

from ..backends.cpu.adapting import optimized
from ..graph import Graph
from ..planner import plan_buffers
from .nodes import described

Facts = dict[str, Any]

MERMAID_LAYERS = 8  # it refuses a diagram of more than 500 edges
_COLOURS = "#dbeafe", "#fde68a", "#bbf7d0", "#fecaca", "#e9d5ff", "#a5f3fc", "#fed7aa", "#fbcfe8", "#d9f99d"


def graph_facts(graph: Graph, fused: bool) -> Facts:
    """The recorded nodes, or the `fused` ones that a step runs, with their places from the planner."""
    nodes = optimized(graph.nodes) if fused else graph.nodes
    plan, descriptions = plan_buffers(nodes), described(nodes)
    holders = [""] * plan.size  # the latest tensor in each float of the arena
    for node, description in zip(nodes, descriptions, strict=True):
        place = plan.places[node.output]
        description["floats"] = place.start, place.stop
        description["overwrites"] = list(filter(None, dict.fromkeys(holders[place.start : place.stop])))
        holders[place.start : place.stop] = [node.name] * len(place)
    unshared = sum(map(len, plan.places.values()))
    return {"nodes": descriptions, "arena_floats": plan.size, "unshared_floats": unshared}


def as_text(facts: Facts, layers: int | None) -> str:
    header = "node", "operation", "reads", "weights", "shape", "floats", "overwrites"
    table: list[tuple[str, ...] | str] = [header]
    for title, nodes in _sections(facts["nodes"], layers):
        table += ["", title] if title else [""]
        table += [
            (
                _short(node["name"], node),
                node["operation"],
                ", ".join(_short(name, node) for name in node["inputs"]),
                _weights(node),
                _shape(node),
                _place(node),
                _some([_short(name, node) for name in node["overwrites"]]),
            )
            for node in nodes
        ]
    rows = [row for row in table if isinstance(row, tuple)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        row if isinstance(row, str) else "  ".join(map(str.ljust, row, widths)).rstrip() for row in table
    ]
    summary = (
        f"{len(facts['nodes'])} nodes. A token takes {facts['arena_floats']:,} floats of the arena,"
        f" and would take {facts['unshared_floats']:,} if no tensors shared memory."
    )
    return "\n".join([*lines, "", summary])


def as_mermaid(facts: Facts, layers: int | None) -> str:
    """Tensors of one colour start at the same place in the arena."""
    lines, edges, layers = ["flowchart TD"], [], layers or MERMAID_LAYERS
    boxes: dict[str, str] = {}  # by a node's name. Those that are left out share one
    sharers: dict[int, list[str]] = {}
    for section, (title, nodes) in enumerate(_sections(facts["nodes"], layers)):
        if not nodes:
            lines.append(f'  others[["{title}"]]')
            read = [x for node in facts["nodes"] if _is_left_out(node, layers) for x in node["inputs"]]
            edges += [f"  {boxes[name]} --> others" for name in dict.fromkeys(read) if name in boxes]
            continue
        lines += [f'  subgraph part{section} ["{title}"]'] if title else []
        for node in nodes:
            box = boxes[node["name"]] = f"n{len(boxes)}"
            heading = dict.fromkeys([_short(node["name"], node), node["operation"]])
            label = ": ".join(heading), _weights(node), f"{_shape(node)}, {_place(node)}"
            lines.append(f'    {box}["{"<br>".join(filter(None, label))}"]')
            edges += [f"  {boxes.get(name, 'others')} --> {box}" for name in node["inputs"]]
            sharers.setdefault(node["floats"][0], []).append(box)
        lines += ["  end"] if title else []
    lines += ["  classDef default fill:#fff,color:#000", *dict.fromkeys(edges)]
    shared = [(start, group) for start, group in sharers.items() if len(group) > 1]
    for colour, (start, group) in zip(_COLOURS, shared, strict=False):
        lines += [f"  classDef at{start} fill:{colour},color:#000", f"  class {','.join(group)} at{start}"]
    return "\n".join(lines)


def _sections(nodes: list[Facts], layers: int | None) -> list[tuple[str, list[Facts]]]:
    """Titled runs of nodes. The layers that are left out make one run, which is empty."""
    sections: list[tuple[str, list[Facts]]] = []
    for left_out, run in groupby(nodes, lambda node: _is_left_out(node, layers)):
        if left_out:
            first, last = layers, list(run)[-1]["layer"]
            sections.append(
                (f"layer {last}, left out" if first == last else f"layers {first} to {last}, left out", [])
            )
        else:
            by_layer = groupby(run, lambda node: node["layer"])
            sections += [("" if layer is None else f"layer {layer}", list(part)) for layer, part in by_layer]
    return sections


def _is_left_out(node: Facts, layers: int | None) -> bool:
    return layers is not None and node["layer"] is not None and node["layer"] >= layers


def _short(name: str, beside: Facts) -> str:
    return name.removeprefix(f"layers.{beside['layer']}.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if names[2:] else "")


def _weights(node: Facts) -> str:
    return ", ".join(f"{x['format']} {'x'.join(map(str, x['shape']))}" for x in node["weights"])


def _shape(node: Facts) -> str:
    return f"({node['rows']}, {node['width']})"


def _place(node: Facts) -> str:
    return "{}..{}".format(*node["floats"])
