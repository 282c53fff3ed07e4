"""From a split to its launches: which kernels compute each node, and with how many threads."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ...graph.nodes import (
    Add,
    Attends,
    Attention,
    Embed,
    Geglu,
    Input,
    KeepWanted,
    Matmul,
    Node,
    Rmsnorm,
    Rope,
    Rotations,
    Scale,
    SharedAttention,
    Softcap,
    Swiglu,
    Tensor,
)
from ...quant.formats import BLOCK, F32, padded
from ..interface import Receive, Send
from ..kv_memory import holder
from .adapting import RopeAttention, in_launch_groups
from .kernels import attention, matmul, operators, weights
from .kernels.warps import MAX_THREADS, WARP, Rounded
from .kv_memory import CudaKVMemory
from .memory import MAX_DECODED, Memory, shaped
from .step import StepMemory, rounded_up

type Launch = Callable[[], None]

OPERATIONS = {Input, Embed, Rmsnorm, Matmul, Add, Swiglu, Rotations, Rope, Attention, KeepWanted}
OPERATIONS |= {Scale, Softcap, Geglu, SharedAttention}
COPIES = Input, Receive, Send  # which the back end makes, before the launches and after them

TOKENS_PER_BLOCK = 8  # of a matmul: they share each load of weights
WARPS_PER_MATMUL = 4096  # about what a large GPU runs at once. Its memory needs that many loads under way
MAX_PIECES = 32  # of a token's attention: one token's heads alone would leave most of a GPU idle


class Lowering:
    """For batches of about the size that `step` now has."""

    def __init__(
        self,
        memory: Memory,
        pages: list[CudaKVMemory],
        step: StepMemory,
        stream: Any,
        gemm: Callable[..., None],
    ) -> None:
        self._memory, self._pages, self._step, self._stream, self._gemm = memory, pages, step, stream, gemm
        self._rounded: Tensor | None = None  # whose int8 codes `memory.rounded` holds by now

    def launches(self, nodes: list[Node]) -> Iterator[Launch]:
        groups = in_launch_groups([x for x in nodes if not isinstance(x, COPIES) and self._rows(x.output)])
        for index, group in enumerate(groups):
            if matmuls := [node for node in group if isinstance(node, Matmul)]:
                few = self._rows(group[0].output) <= MAX_DECODED
                yield from self._decode(matmuls) if few else self._prefill(matmuls)
            else:
                yield from self._lower(group[0], following=groups[min(index + 1, len(groups) - 1)][0])

    def _lower(self, node: Node, following: Node) -> Iterator[Launch]:
        memory, step, width = self._memory, self._step.arrays[0], node.output.width
        out, each = memory[node.output], partial(self._for_each_number, node.output)
        match node:
            case Embed(table=table):
                yield each(weights.embed(table.format), out, memory[table], step)
            case Rmsnorm(x=x, weight=weight, epsilon=epsilon) if len(weight) == width:
                arrays = out, self._rounding(node, following), memory[x], memory[weight]
                yield self._for_each_token(x, operators.rmsnorm, *arrays, width, np.float32(epsilon))
            case Rmsnorm(x=x, weight=weight, epsilon=epsilon):
                settings = width, np.float32(epsilon), len(weight)
                yield each(operators.rmsnorm_heads, out, memory[x], memory[weight], *settings)
            case Add(a=a, b=b):
                yield each(operators.add, out, memory[a], memory[b])
            case Swiglu(gate=gate, up=up):
                yield each(operators.swiglu, out, self._rounding(node, following), memory[gate], memory[up])
            case Rotations(frequencies=frequencies, magnitude=magnitude):
                yield each(operators.rotations, out, memory[frequencies], memory[magnitude], width, step)
            case Rope(x=x, rotations=rotations):
                yield each(operators.rope, out, memory[x], memory[rotations], width, rotations.width)
            case KeepWanted(x=x):
                yield each(operators.keep_wanted, out, memory[x], step)
            case Scale(x=x, factor=factor):
                yield each(operators.scale, out, memory[x], memory[factor])
            case Softcap(x=x, cap=cap):
                yield each(operators.softcap, out, memory[x], np.float32(cap))
            case Geglu(gate=gate, up=up):
                yield each(operators.geglu, out, self._rounding(node, following), memory[gate], memory[up])
            case Attends():
                yield from self._attention(node, self._rounding(node, following))
            case _:
                raise NotImplementedError(node)

    def _attention(self, node: Attends, rounded: Rounded) -> Iterator[Launch]:
        q, layer, memory, pages = node.q, node.cache, self._memory, holder(self._pages, node.cache)
        step, tokens, size = self._step.arrays[pages.group.number], self._rows(q), layer.head_size
        heads = attention.Heads(
            pages.pool,
            pages.layers.index(layer),
            size,
            q.width // size // layer.kv_heads,
            layer.window or 2**31 - 1,
            np.float32(np.finfo(pages.dtype).max),
            isinstance(node, RopeAttention),
            memory[node.rotations if isinstance(node, RopeAttention) else q],
        )
        pieces = min(MAX_PIECES, self._step.capacity // tokens, len(pages.pool))
        partials = shaped(memory.partials, np.float32, tokens, pieces, q.width // size, padded(size) + 2)
        if isinstance(node, Attention):
            yield self._for_each_number(
                node.k, attention.store_kv, memory[node.k], memory[node.v], heads, step
            )
        grid = q.width // size, tokens, pieces
        yield self._launch(attention.attend, grid, padded(size), partials, memory[q], heads, step)
        yield self._for_each_number(q, attention.combine, memory[node.output], rounded, partials, heads, step)

    def _decode(self, group: list[Matmul]) -> Iterator[Launch]:
        x, weight, memory = group[0].x, group[0].weight, self._memory
        if weight.format.quantized and self._rounded is not x:
            self._rounded = x
            yield self._for_each_number(x, operators.quantize, memory.rounded, memory[x])
        products, tokens = list(map(self._product, group)), min(self._rows(x), TOKENS_PER_BLOCK)
        tiles = sum(len(product.tiles.words) for product in products)
        warps = rounded_up(WARPS_PER_MATMUL // tiles // 2 + 1)  # a power of two, for blocks that fit together
        warps = min(warps, matmul.max_warps(tokens), padded(x.width) // BLOCK)
        kernel, grid = matmul.matmul(weight.format, tokens), (tiles, self._rows(x) // tokens)
        yield self._launch(kernel, grid, (WARP, warps), memory[x], memory.rounded, *(products * 3)[:3])

    def _prefill(self, group: list[Matmul]) -> Iterator[Launch]:
        x, weight, memory = group[0].x, group[0].weight, self._memory
        dtype, unpack = np.float32 if weight.format is F32 else np.float16, weights.unpack(weight.format)
        tokens, inputs = self._rows(x), padded(x.width)
        narrowed, scales = shaped(memory.narrowed, dtype, tokens, inputs), memory.token_scales
        yield self._for_each_token(x, matmul.narrow, narrowed, scales, memory[x])
        at_once = len(memory.unpacked.view(dtype)) // inputs // BLOCK * BLOCK  # outputs
        for node in group:
            out, tiles, addend = self._product(node)
            for first in range(0, out.shape[1], at_once):
                count = min(at_once, out.shape[1] - first)
                unpacked = shaped(memory.unpacked, dtype, inputs, count)
                yield self._over(count, inputs // BLOCK, unpack, unpacked, tiles, first // BLOCK)
                yield partial(self._gemm, narrowed, unpacked, out[:tokens, first : first + count])
            yield self._for_each_number(node.output, matmul.finish, out, scales, addend)

    def _product(self, node: Matmul) -> matmul.Product:
        bias = self._memory.no_bias if node.bias is None else self._memory[node.bias]
        return matmul.Product(self._memory[node.output], self._memory[node.weight], bias)

    def _rounding(self, node: Node, after: Node) -> Rounded:
        """Whether a node's kernel should also round its output, for a matmul that follows at once."""
        reads = isinstance(after, Matmul) and after.x is node.output and after.weight.format.quantized
        if reads and self._rows(node.output) <= MAX_DECODED:
            self._rounded = node.output
        return self._memory.rounded._replace(wanted=self._rounded is node.output)

    def _rows(self, x: Tensor) -> int:
        return rounded_up(self._step.rows(x))

    def _for_each_token(self, x: Tensor, kernel: Any, *arguments: Any) -> Launch:
        return self._launch(kernel, self._rows(x), min(padded(x.width), MAX_THREADS), *arguments)

    def _for_each_number(self, x: Tensor, kernel: Any, *arguments: Any) -> Launch:
        return self._over(padded(x.width), self._rows(x), kernel, *arguments)

    def _over(self, columns: int, rows: int, kernel: Any, *arguments: Any) -> Launch:
        threads = min(columns, operators.COLUMNS)
        return self._launch(kernel, (-(-columns // threads), rows), threads, *arguments)

    def _launch(self, kernel: Any, grid: Any, block: Any, *arguments: Any) -> Launch:
        return lambda: kernel[grid, block, self._stream](*arguments)
