"""A graph and its memory plan, as a table or a Mermaid diagram."""

from itertools import groupby
from typing import Any

from ...backends.interface import Receive
from ...backends.splitting import Placement
from ...graph import Graph
from ...graph.nodes import Node
from ...planner import plan_buffers
from .nodes import described

type Facts = dict[str, Any]

MERMAID_LAYERS = 8  # it refuses a diagram of more than 500 edges
_COLOURS = "#dbeafe", "#fde68a", "#bbf7d0", "#fecaca", "#e9d5ff", "#a5f3fc", "#fed7aa", "#fbcfe8", "#d9f99d"


def graph_facts(graph: Graph, placement: Placement, fused: bool) -> Facts:
    """The recorded nodes, or the `fused` ones that a step runs, in their splits and their places."""
    cut = placement.steps if fused else placement.cut
    splits = cut(graph.nodes, 1)
    facts: dict[Node, Facts] = {}
    arena = unshared = 0
    for device in dict.fromkeys(split.device for split in splits):  # each has an arena of its own
        nodes = [node for split in splits if split.device is device for node in split.nodes]
        plan = plan_buffers(nodes)
        holders = [""] * plan.size  # the latest tensor in each float of the arena
        for node, description in zip(nodes, described(nodes), strict=True):
            place = plan.places[node.output]
            overwrites = list(filter(None, dict.fromkeys(holders[place.start : place.stop])))
            facts[node] = description | {"floats": (place.start, place.stop), "overwrites": overwrites}
            holders[place.start : place.stop] = [node.name] * len(place)
        arena, unshared = arena + plan.size, unshared + sum(map(len, plan.places.values()))

    copies = [node for node in facts if isinstance(node, Receive)]
    for node in copies:
        facts[node]["inputs"] = [node.sender.name]
    return {
        "nodes": [facts[node] | {"split": i} for i, split in enumerate(splits) for node in split.nodes],
        "splits": [split.device.name for split in splits],
        "copies": len(copies),
        "arena_floats": arena,
        "unshared_floats": unshared,
    }


def as_text(facts: Facts, layers: int | None) -> str:
    header = "node", "operation", "reads", "weights", "shape", "floats", "overwrites"
    table: list[tuple[str, ...] | str] = [header]
    for title, nodes in _sections(facts, layers):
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
        row if isinstance(row, str) else "  ".join(map(str.ljust, row, widths, strict=True)).rstrip()
        for row in table
    ]
    summary = (
        f"{len(facts['nodes'])} nodes. A token takes {facts['arena_floats']:,} floats of the arena,"
        f" and would take {facts['unshared_floats']:,} if no tensors shared memory."
    )
    return "\n".join([*lines, "", _splits(facts), summary])


def as_mermaid(facts: Facts, layers: int | None) -> str:
    """Tensors of one colour start at the same place in the arena."""
    lines, edges, layers = ["flowchart TD"], [], layers or MERMAID_LAYERS
    boxes: dict[str, str] = {}  # by a node's name. Those that are left out share one
    sharers: dict[int, list[str]] = {}
    for section, (title, nodes) in enumerate(_sections(facts, layers)):
        if not nodes:
            lines.append(f'  others[["{title}"]]')
            read = [x for node in facts["nodes"] if _is_left_out(node, layers) for x in node["inputs"]]
            edges += [f"  {boxes[name]} --> others" for name in dict.fromkeys(read) if name in boxes]
            continue
        lines += [f'  subgraph part{section} ["{title}"]'] if title else []
        for node in nodes:
            box = boxes[node["name"]] = f"n{len(boxes)}"
            heading = dict.fromkeys([_short(node["name"], node), node["operation"]])
            label = ": ".join(heading), _weights(node), ", ".join(filter(None, [_shape(node), _place(node)]))
            lines.append(f'    {box}["{"<br>".join(filter(None, label))}"]')
            edges += [f"  {boxes.get(name, 'others')} --> {box}" for name in node["inputs"]]
            sharers.setdefault(node["floats"][0], []).append(box)
        lines += ["  end"] if title else []
    lines += ["  classDef default fill:#fff,color:#000", *dict.fromkeys(edges)]
    shared = [(start, group) for start, group in sharers.items() if len(group) > 1]
    for colour, (start, group) in zip(_COLOURS, shared, strict=False):
        lines += [f"  classDef at{start} fill:{colour},color:#000", f"  class {','.join(group)} at{start}"]
    return "\n".join(lines)


def _sections(facts: Facts, layers: int | None) -> list[tuple[str, list[Facts]]]:
    """Titled runs of nodes. The layers that are left out make one run, which is empty."""
    sections: list[tuple[str, list[Facts]]] = []
    for left_out, run in groupby(facts["nodes"], lambda node: _is_left_out(node, layers)):
        if left_out:
            first, last = layers, list(run)[-1]["layer"]
            which = f"layer {last}" if first == last else f"layers {first} to {last}"
            sections.append((f"{which}, left out", []))
            continue
        for (split, layer), part in groupby(run, lambda node: (node["split"], node["layer"])):
            title = [f"split {split} on {facts['splits'][split]}"] if facts["copies"] else []
            sections.append((", ".join(title if layer is None else [*title, f"layer {layer}"]), list(part)))
    return sections


def _splits(facts: Facts) -> str:
    devices, copies = facts["splits"], facts["copies"]
    if len(devices) == 1:
        return f"1 split, on {devices[0]}."
    order = ", ".join(devices[:6]) + (" and so on" if devices[6:] else "")
    copied = f"{copies} tensor{'s' * (copies > 1)}"
    return f"{len(devices)} splits, on {order}. A step copies {copied} between them."


def _is_left_out(node: Facts, layers: int | None) -> bool:
    return layers is not None and node["layer"] is not None and node["layer"] >= layers


def _short(name: str, beside: Facts) -> str:
    return name.removeprefix(f"layers.{beside['layer']}.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if names[2:] else "")


def _weights(node: Facts) -> str:
    return ", ".join(f"{x['format']} {'x'.join(map(str, x['shape']))}" for x in node["weights"])


def _shape(node: Facts) -> str:
    return f"({node['rows']}, {node['width']})" if node["width"] else ""  # `send` has no output


def _place(node: Facts) -> str:
    return "{}..{}".format(*node["floats"]) if node["width"] else ""
