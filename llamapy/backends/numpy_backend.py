"""`--device numpy`: replay a graph with the definitions in `reference.py`, and compile nothing."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..graph.nodes import Attends, Attention, Input, Node, PerStep, Tensor
from ..kv_cache import PAGE, Batch, KVCache, PageGroup
from ..quant.formats import BLOCK, padded_floats
from ..quant.reference import cache_codes, cache_values
from ..quant.tiles import Matrix, address
from ..sampling.draw import NO_TOKEN, Draw, draw
from . import reference_extended as reference
from .kv_memory import KVMemory, holder


class Numpy:
    name = "numpy"

    def __init__(self) -> None:
        self._floats: dict[int, np.ndarray] = {}  # each matrix, decoded once for a model and all its traces

    def supports(self, node: Node) -> bool:
        return True

    def optimized(self, nodes: list[Node], readers: Counter[Tensor]) -> list[Node]:
        return nodes

    def load(
        self, splits: list[list[Node]], batch: Batch, kv_cache: KVCache, result: Tensor | None = None
    ) -> NumpyBackend:
        for weight in (x for split in splits for node in split for x in node.weights):
            if isinstance(weight, Matrix) and address(weight) not in self._floats:
                self._floats[address(weight)] = weight.values()
        return NumpyBackend(splits, result, batch, kv_cache, self._floats)


class NumpyBackend:
    def __init__(
        self, splits: list[list[Node]], result: Tensor | None, batch: Batch, kv_cache: KVCache, floats: Any
    ) -> None:
        nodes = [node for split in splits for node in split]
        self._splits, self._result, self._batch, self._floats = splits, result, batch, floats
        self.kv_memories = [NumpyKVMemory(group, nodes) for group in kv_cache.groups]
        self._last_reader = {x: node for node in nodes for x in node.tensors}
        self._values: dict[Tensor | PerStep | None, Any] = {}

    def fill(self) -> None:
        tokens, positions, _, wanted = self._batch.rows()
        self._values = {PerStep.tokens: tokens, PerStep.positions: positions, PerStep.wanted: wanted}

    @np.errstate(all="ignore")  # the sampler reports NaN and infinity
    def run_split(self, index: int) -> None:
        for node in self._splits[index]:
            operands = {name: self._value(x) for name, x in node.operands.items()}
            if isinstance(node, Input):
                self._values[node.output] = node.values
            elif isinstance(node, Attends):
                self._values[node.output] = np.concatenate(list(self._attention(node, operands)))
            else:
                self._values[node.output] = getattr(reference, node.operation)(**operands)
            for x in node.tensors:
                if self._last_reader[x] is node:
                    self._values.pop(x, None)

    def _value(self, operand: Any) -> Any:
        if isinstance(operand, Matrix):
            return self._floats[address(operand)]
        return self._values[operand] if isinstance(operand, Tensor | PerStep) else operand

    def _attention(self, node: Attends, operands: dict[str, Any]) -> Iterator[np.ndarray]:
        """One sequence at a time, since each has its own keys and values."""
        memory, first = holder(self.kv_memories, node.cache), 0
        here = memory.layers.index(node.cache)
        for sequence, start, stop, _, _ in self._batch.chunks:
            table, rows = sequence.tables[memory.group.number], slice(first, first := first + stop - start)
            own = operands | {"q": operands["q"][rows]}
            if isinstance(node, Attention):
                for slot, pair in enumerate(memory.rounded(operands["k"][rows], operands["v"][rows]), start):
                    memory.page(table.pages[slot // PAGE])[slot % PAGE, here] = pair
            pages = [memory.page(number)[:, here] for number in table.held]
            slots = np.concatenate(pages, dtype=np.float32)[: stop - table.dropped * PAGE]
            if isinstance(node, Attention):  # whose definition appends the new ones itself
                slots, new = np.split(slots, [start - stop])
                own |= {"k": new[:, 0], "v": new[:, 1]}
            own["cache"] = reference.KeysAndValues(slots[:, 0], slots[:, 1], node.cache.window)
            yield getattr(reference, node.operation)(**own)

    def array(self, tensor: Tensor) -> np.ndarray:
        return self._values[tensor]

    @np.errstate(over="ignore")  # a tiny temperature
    def sample(self, draws: list[Draw]) -> list[int]:
        tokens = []
        for one in draws:
            logits = self._values[self._result][one.row, : one.vocab_size]
            tokens.append(draw(logits, *one[2:]) if np.isfinite(logits.max()) else NO_TOKEN)
        return tokens

    def close(self) -> None:
        self._values.clear()


class NumpyKVMemory(KVMemory):
    """A page is (PAGE, layers, keys and values, kv_heads, head_size), which is also how slots are saved."""

    def __init__(self, group: PageGroup, nodes: list[Node]) -> None:
        super().__init__(group, nodes)
        self._pages: dict[int, np.ndarray] = {}

    def rounded(self, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        """(tokens, 2, kv_heads, head_size), as a page holds them."""
        new = np.stack([k, v], axis=1).reshape(len(k), 2, -1, self._layer.head_size).astype(self.dtype)
        # As in the kernels, a token that overflows the cache gets a key of NaN, which shows in the logits.
        new[~np.isfinite(new).all(axis=(1, 2, 3))] = np.reshape([np.nan, 0], (2, 1, 1))
        return self._quantized(new)

    def _quantized(self, pairs: np.ndarray) -> np.ndarray:
        """For (..., 2, kv_heads, head_size). In q8_0, a key has a scale for every 32 numbers, a value one."""
        if not self._layer.quantized:
            return pairs
        keys, values = np.moveaxis(padded_floats(pairs), -3, 0)
        keys = cache_values(*cache_codes(keys.reshape(-1, BLOCK))).reshape(keys.shape)
        both = np.stack([keys, cache_values(*cache_codes(values))], axis=-3)
        return both[..., : self._layer.head_size].astype(self.dtype)

    def page(self, number: int) -> np.ndarray:
        if number not in self._pages:
            shape = PAGE, len(self.layers), 2, self._layer.kv_heads, self._layer.head_size
            self._pages[number] = np.zeros(shape, self.dtype)
        return self._pages[number]

    def read(self, number: int, place: int, slots: np.ndarray) -> None:
        slots[...] = self.page(number)[place : place + len(slots)]

    def write(self, number: int, place: int, slots: np.ndarray) -> None:
        self.page(number)[place : place + len(slots)] = self._quantized(slots)
