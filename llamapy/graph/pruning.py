"""Spare a graph the rows that nothing will read.

After the last attention no token looks at another. So from there on, only the tokens that want logits need
computing, and `keep_wanted` can move up to that point.
"""

from dataclasses import replace

from .nodes import KeepWanted, Node, RowByRow, Tensor


def keep_wanted_early(nodes: list[Node]) -> list[Node]:
    keep = next((node for node in nodes if isinstance(node, KeepWanted)), None)
    if keep is None:
        return nodes
    # Going backwards, find the nodes of whose output only the wanted rows are read.
    wanted_rows = {keep.x: keep.output}
    needed_whole: set[Tensor] = set()
    shrinking: set[Node] = set()
    for node in reversed(nodes):
        if isinstance(node, RowByRow) and node.output in wanted_rows and node.output not in needed_whole:
            shrinking.add(node)
            wanted_rows |= {x: replace(x, wanted_only=True) for x in node.tensors if x not in wanted_rows}
        elif node is not keep:
            needed_whole.update(node.tensors)

    pruned = []
    for node in nodes:
        if node in shrinking:
            shrunk = node.with_operands(lambda x: wanted_rows[x] if isinstance(x, Tensor) else x)
            pruned.append(replace(shrunk, output=wanted_rows[node.output]))
        elif node is not keep:
            pruned.append(node)
            if output := wanted_rows.get(node.output):
                name = f"{node.name}_wanted"
                pruned.append(replace(keep, output=output, x=node.output, name=name, layer=node.layer))
    return pruned
