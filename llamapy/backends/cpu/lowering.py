"""From a graph to a program: which kernels compute each node, and how their work is cut into jobs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from ...errors import Error
from ...graph.nodes import (
    ClampedSwiglu,
    Columns,
    Embed,
    Geglu,
    Input,
    Matmul,
    Node,
    PerStep,
    Route,
    Scale,
    ScaleByPosition,
    Softcap,
    Tensor,
    Unpair,
)
from ...planner import plan_buffers
from ...quant.formats import BLOCK, aligned_zeros, padded, padded_floats
from ...quant.tiles import Matrix
from ..interface import Receive, Send
from ..kv_memory import holder
from .abi import ExpertProducts, Rows, Tiles, attention_scratch, matmul_scratch, words
from .adapting import Attend, Combine, ExpertMatmul, NarrowActivations, SortChoices, Spread, WeightedSum
from .step import PIECES, SPANS, StepMemory

# Where each token is treated on its own, a job has about so many numbers. Less is not worth handing over.
FLOATS_PER_JOB = 4096
WHOLE_TILES = 24  # tokens: a multiple of every CPU's tallest register tile
# So that a thread that falls behind can be helped.
MATMUL_JOBS_PER_THREAD, EXPERT_JOBS_PER_THREAD = 4, 16

# The kernels that LLaMA does not need are compiled apart from the `common` ones.
_LIBRARIES: dict[type[Node], str] = {NarrowActivations: "bf16", Spread: "experts", WeightedSum: "experts"}
_LIBRARIES |= dict.fromkeys(
    [Scale, ScaleByPosition, Softcap, Geglu, ClampedSwiglu, Columns, Unpair], "extended"
)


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
    inner: Call | None = None  # a kernel that this one calls. Its address goes before the other arguments


@cache
def constant(count: int) -> np.ndarray:
    return np.array([count], np.int64)


class Program:
    """The calls that compute some nodes from `adapting.py`, and the arena that their tensors live in."""

    def __init__(self, nodes: list[Node], step: StepMemory, threads: int = 1) -> None:
        self._step, self._plan, self._threads = step, plan_buffers(nodes), threads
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
        for call, following in pairwise(call for call in self.calls if call.kernel.endswith("matmul")):
            if following.kernel == "matmul":  # which experts come next is not known yet
                tiles, count = following.arguments[2].data, int(following.parts[0])
                call.next_tiles = tiles, count, len(tiles) // count

    def array(self, tensor: Tensor) -> np.ndarray:
        """(capacity * repeats, padded width)"""
        if tensor in self._received:
            return self._received[tensor]
        place, capacity = self._plan.places[tensor], self._step.capacity
        return self._arena[place.start * capacity : place.stop * capacity].reshape(
            capacity * tensor.repeats, -1
        )

    def _lower(self, node: Node) -> Iterator[Call]:
        """Unless a case says otherwise, a kernel takes the output, and then the operands in their order."""
        step, rows = self._step, self._step.rows(node.output)
        out, operands = self._argument(node.output), {n: self._argument(x) for n, x in node.operands.items()}

        def by_rows(library: str, kernel: str, *arguments: Any) -> Call:
            widest = max(x.width for x in (node.output, *node.tensors))
            return Call(library, kernel, arguments, rows, -(-FLOATS_PER_JOB // widest), constant(1))

        match node:
            case Input(values=values):
                if len(values) != step.capacity:
                    raise Error(f"an input has {len(values)} rows, but the batch holds {step.capacity}")
                yield by_rows("common", "copy", out, Rows(values, out.width, out.width))
            case Send(x=x):
                yield by_rows("common", "copy", Rows(node.rows, x.width, padded(x.width)), operands["x"])
            case Matmul():
                yield self._matmul(node)
            case Embed(table=table):
                yield by_rows(f"matmul-{table.format.name}", "embed", out, *operands.values())
            case Attend(cache=cache) | Combine(cache=cache):
                memory = holder(step.kv_memories, cache)
                library, batch = f"attention-{memory.precision}", step.arrays[memory.group.number]
                if isinstance(node, Combine):
                    inputs = operands["partials"], _one_row(node.sinks)
                    yield by_rows(library, "combine", out, *inputs, memory.heads(cache, out.width), batch)
                    return
                heads, spans = memory.heads(cache, node.q.width), step.count(SPANS)
                self._needs_scratch(attention_scratch(heads))
                if node.k:
                    storing = operands["k"], operands["v"], heads, batch
                    yield Call(library, "store_kv", storing, spans, 1, constant(cache.kv_heads))
                parts = step.count(PIECES, cache.kv_heads)
                yield Call(library, "attend", (out, operands["q"], heads, batch), spans, 1, parts)
            case Route(logits=logits, count=count, normalize=normalize, scales=scales):
                self._needs_scratch(padded(logits.width))  # `sort_choices` needs as much
                yield by_rows("experts", "route", out, operands["logits"], count, normalize, _one_row(scales))
            case SortChoices():
                yield Call(
                    "experts", node.operation, (out, *operands.values()), rows, step.capacity, constant(1)
                )
            case ExpertMatmul():
                yield self._expert_matmul(node)
            case _:
                yield by_rows(_LIBRARIES.get(type(node), "common"), node.operation, out, *operands.values())

    def _matmul(self, node: Matmul | ExpertMatmul) -> Call:
        x, weight, (*_, outputs, inputs) = node.x, node.weight, node.weight.shape
        addend = self._argument(node.bias) if isinstance(node.bias, Tensor) else _one_row(node.bias, outputs)
        arguments = *map(self._argument, (node.output, x, weight)), addend
        self._needs_scratch(matmul_scratch(inputs))
        rows, tiles = self._step.rows(node.output), padded(outputs) // BLOCK
        # A job unpacks its tile once, so it takes all tokens, unless that leaves threads short of jobs.
        shares = -(-MATMUL_JOBS_PER_THREAD * self._threads // tiles)
        tokens_per_job = padded(-(-self._step.capacity // shares), WHOLE_TILES)
        return Call(
            f"matmul-{weight.format.name}", "matmul", arguments, rows, tokens_per_job, constant(tiles)
        )

    def _expert_matmul(self, node: ExpertMatmul) -> Call:
        """Each expert gets the arguments of the first, with its own weights and bias."""
        first, (experts, outputs, _) = self._matmul(node), node.weight.shape
        _, _, tiles, bias = first.arguments
        own_bytes, own_bias = len(tiles.data) // experts, 4 * padded(outputs) * bool(bias.width)
        steps = Rows(0, 0, 0), Rows(0, 0, 0), Tiles(own_bytes, 0), Rows(own_bias, 0, 0)
        start, step = (np.frombuffer(words(x), np.int64) for x in (first.arguments, steps))
        table, jobs = start + np.arange(experts)[:, None] * step, EXPERT_JOBS_PER_THREAD * self._threads
        products = ExpertProducts(table, len(start), experts, int(first.parts[0]), jobs)
        arguments, rows = (self._argument(node.sorting), products), self._step.rows(node.sorting)
        return Call(
            "experts", node.operation, arguments, rows, self._step.capacity, constant(jobs), inner=first
        )

    def _needs_scratch(self, floats: int) -> None:
        self.scratch_floats = max(self.scratch_floats, floats)

    def _argument(self, operand: Any) -> Any:
        """An operand as kernels take it."""
        match operand:
            case Tensor():
                return Rows(self.array(operand), operand.width, padded(operand.width))
            case None:
                return Rows(0, 0, 0)
            case Matrix():
                return Tiles(operand.data, -(-operand.shape[-1] // operand.format.columns))
            case np.ndarray() if operand.ndim == 1:
                return padded_floats(operand)
            case PerStep():
                return getattr(self._step.arrays[0], operand.name)
        return operand


def _one_row(vector: np.ndarray | None, width: int = 0) -> Rows:
    """With a stride of 0, every token reads the same row. Further rows of that width may follow it."""
    if vector is None:
        return Rows(0, 0, 0)
    rows = vector.reshape(-1, width or len(vector))
    return Rows(padded_floats(rows), rows.shape[1], 0)


def _overlap(these: list[range], those: list[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in these for b in those)
