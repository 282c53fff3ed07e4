"""From a graph to a program: which kernels compute each node, and how their work is cut into jobs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from ...errors import Error
from ...graph.recording import Node, Tensor
from ...kv_cache.pages import Batch
from ...planner import plan_buffers
from ...quant.formats import BLOCK, Matrix, aligned_zeros, padded, padded_floats
from .abi import Rows, Tiles, attention_scratch, matmul_scratch
from .step import StepMemory

ROWS_PER_JOB = 8  # for the operations that treat each token on its own
ACTIVATION_BYTES_PER_JOB = 256 << 10  # a matmul job's tokens should stay in the L2 cache
WHOLE_TILES = 24  # tokens: a multiple of every register tile


@dataclass
class Call:
    """An `abi.Instruction` in the making."""

    library: str
    kernel: str
    arguments: tuple[Any, ...]
    rows: np.ndarray  # (1,), and so is `parts`: counts that may change with each batch
    rows_per_job: int
    parts: np.ndarray
    waits: bool = True
    next_tiles: tuple[Any, int, int] = (0, 0, 0)


@cache
def constant(count: int) -> np.ndarray:
    return np.array([count], np.int64)


class Program:
    """The calls that compute some nodes from `adapting.py`, and the arena that their tensors live in."""

    def __init__(self, nodes: list[Node], step: StepMemory) -> None:
        self._step, self._plan = step, plan_buffers(nodes)
        self._arena = aligned_zeros(self._plan.size * step.capacity * 4).view(np.float32)
        self.calls: list[Call] = []
        self.ends: dict[Tensor, int] = {}  # after how many calls each tensor is ready
        self.scratch_floats = 0  # that each thread needs
        self._received = {node.output: node.inputs[0].rows for node in nodes if node.operation == "receive"}
        reading: list[range] = []  # by the calls since the last wait, which may all run at once
        writing: list[range] = []
        for node in nodes:
            if node.output in self._received:  # it is in this machine's memory, and is read where it is
                self.ends[node.output] = len(self.calls)
                continue
            reads = [self._plan.places[x] for x in node.tensors]
            writes = [self._plan.places[node.output]]
            first, *others = self._lower(node)
            first.waits = _overlap(reads, writing) or _overlap(writes, reading + writing)
            reading, writing = (reads, writes) if first.waits else (reading + reads, writing + writes)
            self.calls += [first, *others]
            self.ends[node.output] = len(self.calls)
        for call, following in pairwise(call for call in self.calls if call.kernel == "matmul"):
            tiles, count = following.arguments[2].data, int(following.parts[0])
            call.next_tiles = tiles, count, len(tiles) // count

    def array(self, tensor: Tensor) -> np.ndarray:
        """(capacity, padded width)"""
        if tensor in self._received:
            return self._received[tensor]
        place, capacity = self._plan.places[tensor], self._step.capacity
        return self._arena[place.start * capacity : place.stop * capacity].reshape(capacity, -1)

    def _lower(self, node: Node) -> Iterator[Call]:
        step, operation = self._step, node.operation
        if operation == "input":
            yield self._copy(node.output, *node.inputs)
            return
        rows = step.wanted_count if node.output.wanted_only else step.token_count
        if operation == "send":
            x, crossing = node.inputs
            target = Rows(crossing.rows, x.width, padded(x.width))
            yield Call("common", "copy", (target, self._argument(x)), rows, ROWS_PER_JOB, constant(1))
            return
        out, *inputs = arguments = tuple(map(self._argument, (node.output, *node.inputs)))
        match operation, node.inputs:
            case "matmul", (x, weight, addend):
                if isinstance(
                    addend, np.ndarray
                ):  # a bias. With a stride of 0, every token adds the same row
                    arguments = *arguments[:3], Rows(arguments[3], len(addend), 0)
                tokens_per_job = padded(max(1, ACTIVATION_BYTES_PER_JOB // (4 * x.width)), WHOLE_TILES)
                self.scratch_floats = max(self.scratch_floats, matmul_scratch(weight.shape[1]))
                tiles = constant(padded(weight.shape[0]) // BLOCK)
                yield Call(f"matmul-{weight.format.name}", operation, arguments, rows, tokens_per_job, tiles)
            case "embed", (table, _):
                yield Call(
                    f"matmul-{table.format.name}", operation, arguments, rows, ROWS_PER_JOB, constant(1)
                )
            case "attend", (query, _, _, cache, _):
                q, k, v, _, batch = inputs
                library, heads = f"attention-{step.pages.precision}", step.pages.heads(cache, query.width)
                self.scratch_floats = max(self.scratch_floats, attention_scratch(heads))
                yield Call(
                    library, "store_kv", (k, v, heads, batch), step.span_count, 1, constant(cache.kv_heads)
                )
                yield Call(
                    library, "attend", (out, q, heads, batch), step.span_count, 1, step.attention_parts
                )
            case "combine", (_, cache, _):
                arguments = out, inputs[0], step.pages.heads(cache, node.output.width), inputs[2]
                yield Call(
                    f"attention-{step.pages.precision}", operation, arguments, rows, ROWS_PER_JOB, constant(1)
                )
            case "narrow_activations", _:
                yield Call("bf16", operation, arguments, rows, ROWS_PER_JOB, constant(1))
            case _:
                yield Call("common", operation, arguments, rows, ROWS_PER_JOB, constant(1))

    def _copy(self, out: Tensor, values: np.ndarray) -> Call:
        if len(values) != self._step.capacity:
            raise Error(f"an input has {len(values)} rows, but the batch holds {self._step.capacity} tokens")
        arguments = self._argument(out), Rows(values, out.width, out.width)
        return Call("common", "copy", arguments, self._step.token_count, ROWS_PER_JOB, constant(1))

    def _argument(self, operand: Any) -> Any:
        """An operand as kernels take it."""
        match operand:
            case Tensor():
                return Rows(self.array(operand), operand.width, padded(operand.width))
            case None:
                return Rows(0, 0, 0)
            case Matrix():
                return Tiles(operand.data, -(-operand.shape[1] // operand.format.columns))
            case np.ndarray():
                return padded_floats(operand)
            case Batch():
                return self._step.arrays
        return operand


def _overlap(these: list[range], those: list[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in these for b in those)
