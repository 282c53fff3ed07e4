"""All that a graph's kernels read and write, the cache apart. It is taken once, at load."""

import math
from typing import Any

import numpy as np
from numba import cuda

from ...graph.nodes import Attends, Matmul, Node, Tensor
from ...planner import plan_buffers
from ...quant.formats import BLOCK, padded, padded_floats
from ...quant.tiles import Matrix, address
from .kernels.warps import Array, Rounded
from .kernels.weights import Tiles

MAX_DECODED = 32  # tokens. For more, it pays to unpack the weights for the tensor cores
UNPACKED_BYTES = 128 << 20  # a larger matrix is unpacked a part at a time


class Memory:
    def __init__(self, nodes: list[Node], capacity: int, stream: Any) -> None:
        self._stream = stream
        plan = plan_buffers(nodes)
        arena = self._zeros(plan.size * capacity)
        places = set(filter(None, plan.places.values()))
        views = {x: arena[x.start * capacity : x.stop * capacity].reshape(capacity, len(x)) for x in places}
        self._tensors = {x: views[place] for x, place in plan.places.items() if place}

        weights = {address(x): x for node in nodes for x in node.weights}
        self._weights = {key: self._upload(x) for key, x in weights.items()}

        shapes = [node.weight.shape for node in nodes if isinstance(node, Matmul)] or [(1, 1)]
        outputs, inputs = (padded(max(sizes)) for sizes in zip(*shapes, strict=True))
        self.no_bias = self._zeros(outputs).reshape(1, outputs)
        codes, scales = self._zeros(MAX_DECODED * inputs // 4), self._zeros(MAX_DECODED * inputs // BLOCK)
        arrays = codes.view(np.uint8), codes.view(np.uint32), scales
        self.rounded = Rounded(True, *(x.reshape(MAX_DECODED, len(x) // MAX_DECODED) for x in arrays))
        self.token_scales, self.narrowed = self._zeros(capacity), self._zeros(capacity * inputs)
        self.unpacked = self._zeros(min(outputs * inputs, max(UNPACKED_BYTES // 4, BLOCK * inputs)))
        heads = [(x.output.width, x.cache.head_size) for x in nodes if isinstance(x, Attends)]
        widest = max((width // size * (padded(size) + 2) for width, size in heads), default=1)
        self.partials = self._zeros(capacity * widest)

    def __getitem__(self, operand: Any) -> Any:
        """A tensor or a weight, as kernels take it."""
        return self._tensors[operand] if isinstance(operand, Tensor) else self._weights[address(operand)]

    def _zeros(self, floats: int) -> Array:
        return cuda.to_device(np.zeros(floats, np.float32), self._stream)

    def _upload(self, weight: Matrix | np.ndarray) -> Any:
        if isinstance(weight, np.ndarray):  # as a tensor of one row
            return cuda.to_device(padded_floats(weight)[None], self._stream)
        data = cuda.to_device(weight.data, self._stream)
        tiles, blocks = (padded(size) // BLOCK for size in weight.shape)
        words = weight.format.block.itemsize // 4
        as_words = data.view(np.uint32).reshape(tiles, blocks, words)
        return Tiles(as_words, data.view(np.float16).reshape(tiles, blocks, 2 * words))


def shaped(scratch: Array, dtype: type, *shape: int) -> Array:
    """The start of a flat array."""
    return scratch.view(dtype)[: math.prod(shape)].reshape(*shape)
