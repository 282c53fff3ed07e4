"""Spare a graph the rows that nothing will read.

After the last attention no token looks at another. So from there on, only the tokens that want logits need
computing, and `keep_wanted` can move up to that point.
"""

from dataclasses import replace

from .recording import Node, Tensor

ROW_BY_ROW = {"rmsnorm", "matmul", "add", "swiglu"}


def keep_wanted_early(nodes: list[Node]) -> list[Node]:
    keep = next((node for node in nodes if node.operation == "keep_wanted"), None)
    if keep is None:
        return nodes
    last, batch = keep.inputs
    kept = {last: keep.output}  # a tensor's wanted rows, where some reader needs no more
    needed_whole: set[Tensor] = set()
    shrinking: set[Tensor] = set()
    for node in reversed(nodes):
        if node.operation in ROW_BY_ROW and node.output in kept and node.output not in needed_whole:
            shrinking.add(node.output)
            kept |= {x: Tensor(x.width, wanted_only=True) for x in node.tensors if x not in kept}
        elif node is not keep:
            needed_whole.update(node.tensors)

    pruned = []
    for node in nodes:
        if node.output in shrinking:
            inputs = tuple(kept[x] if isinstance(x, Tensor) else x for x in node.inputs)
            pruned.append(replace(node, output=kept[node.output], inputs=inputs))
        elif node is not keep:
            pruned.append(node)
            if node.output in kept:
                moved = replace(keep, output=kept[node.output], inputs=(node.output, batch))
                pruned.append(replace(moved, name=f"{node.name}_wanted", layer=node.layer))
    return pruned
