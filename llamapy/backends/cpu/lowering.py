"""From a graph to a program: which kernels compute each node, and how their work is cut into jobs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from ...errors import Error
from ...graph.nodes import Embed, Input, Matmul, Node, PerStep, Tensor
from ...planner import plan_buffers
from ...quant.formats import BLOCK, aligned_zeros, padded, padded_floats
from ...quant.tiles import Matrix
from ..interface import Receive, Send
from .abi import Rows, Tiles, attention_scratch, matmul_scratch
from .adapting import Attend, Combine, NarrowActivations
from .step import StepMemory

ROWS_PER_JOB = 8  # for the operations that treat each token on its own
ACTIVATION_BYTES_PER_JOB = 256 << 10  # a matmul job's tokens should stay in the L2 cache
WHOLE_TILES = 24  # tokens: a multiple of every register tile


@dataclass
class Call:
    """A kernel and its arguments, before they are packed into an `abi.Instruction`."""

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
        self._received = {node.output: node.sender.rows for node in nodes if isinstance(node, Receive)}
        # Calls may overlap in time, until one touches memory that an unfinished call writes or still reads.
        reading: list[range] = []
        writing: list[range] = []
        for node in nodes:
            if node.output in self._received:  # it arrives in main memory, so it needs no copy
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
        """Unless a case says otherwise, a kernel takes the output, and then the operands in their order."""
        step, rows = self._step, self._step.rows(node.output)
        out, operands = self._argument(node.output), {n: self._argument(x) for n, x in node.operands.items()}
        attention = f"attention-{step.kv_memory.precision}"

        def by_rows(library: str, kernel: str, *arguments: Any) -> Call:
            return Call(library, kernel, arguments, rows, ROWS_PER_JOB, constant(1))

        match node:
            case Input(values=values):
                if len(values) != step.capacity:
                    raise Error(f"an input has {len(values)} rows, but the batch holds {step.capacity}")
                yield by_rows("common", "copy", out, Rows(values, out.width, out.width))
            case Send(x=x):
                yield by_rows("common", "copy", Rows(node.rows, x.width, padded(x.width)), operands["x"])
            case Matmul(x=x, weight=weight, bias=bias):
                if isinstance(bias, np.ndarray):  # with a stride of 0, every token adds the same row
                    operands["bias"] = Rows(operands["bias"], len(bias), 0)
                tokens_per_job = padded(max(1, ACTIVATION_BYTES_PER_JOB // (4 * x.width)), WHOLE_TILES)
                self.scratch_floats = max(self.scratch_floats, matmul_scratch(weight.shape[1]))
                library, tiles = f"matmul-{weight.format.name}", constant(padded(weight.shape[0]) // BLOCK)
                yield Call(library, "matmul", (out, *operands.values()), rows, tokens_per_job, tiles)
            case Embed(table=table):
                yield by_rows(f"matmul-{table.format.name}", "embed", out, *operands.values())
            case Attend(cache=cache):
                heads, spans = step.kv_memory.heads(cache, node.q.width), step.span_count
                self.scratch_floats = max(self.scratch_floats, attention_scratch(heads))
                storing = operands["k"], operands["v"], heads, step.arrays
                yield Call(attention, "store_kv", storing, spans, 1, constant(cache.kv_heads))
                attending = out, operands["q"], heads, step.arrays
                yield Call(attention, "attend", attending, spans, 1, step.attention_parts)
            case Combine(cache=cache):
                heads = step.kv_memory.heads(cache, out.width)
                yield by_rows(attention, "combine", out, operands["partials"], heads, step.arrays)
            case NarrowActivations():
                yield by_rows("bf16", node.operation, out, *operands.values())
            case _:
                yield by_rows("common", node.operation, out, *operands.values())

    def _argument(self, operand: Any) -> Any:
        """An operand as kernels take it."""
        match operand:
            case Tensor():
                return Rows(self.array(operand), operand.width, padded(operand.width))
            case None:
                return Rows(0, 0, 0)
            case Matrix():
                return Tiles(operand.data, -(-operand.shape[1] // operand.format.columns))
            case np.ndarray() if operand.ndim == 1:
                return padded_floats(operand)
            case PerStep():
                return getattr(self._step.arrays, operand.name)
        return operand


def _overlap(these: list[range], those: list[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in these for b in those)
