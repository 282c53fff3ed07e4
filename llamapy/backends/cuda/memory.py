"""All that a graph's kernels read and write, the cache apart. It is taken once, at load."""

import math
from typing import Any

import numpy as np
from numba import cuda

from ...graph.recording import Node, Tensor
from ...planner import plan_buffers
from ...quant.formats import BLOCK, Matrix, padded, padded_floats
from .kernels.warps import Array, Rounded
from .kernels.weights import Tiles

MAX_DECODED = 32  # tokens. For more, it pays to unpack the weights for the tensor cores
UNPACKED_BYTES = 128 << 20  # a larger matrix is unpacked a part at a time


class Memory:
    def __init__(self, nodes: list[Node], capacity: int, stream: Any) -> None:
        self._stream = stream
        plan = plan_buffers(nodes)
        arena = self._zeros(plan.size * capacity)
        views = {
            x: arena[x.start * capacity : x.stop * capacity].reshape(capacity, len(x))
            for x in {*plan.places.values()}
            if x
        }
        self._tensors = {x: views[place] for x, place in plan.places.items() if place}

        self._weights: dict[int, Any] = {}  # by the `id` of their bytes in main memory, which tied ones share
        for node in nodes:
            for x in node.inputs if node.operation != "input" else ():
                data = x.data if isinstance(x, Matrix) else x
                if isinstance(data, np.ndarray) and id(data) not in self._weights:
                    self._weights[id(data)] = self._upload(x)

        shapes = [node.inputs[1].shape for node in nodes if node.operation == "matmul"] or [(1, 1)]
        outputs, inputs = (padded(max(sizes)) for sizes in zip(*shapes, strict=True))
        self.no_bias = self._zeros(outputs).reshape(1, outputs)
        codes, scales = self._zeros(MAX_DECODED * inputs // 4), self._zeros(MAX_DECODED * inputs // BLOCK)
        self.rounded = Rounded(
            True,
            codes.view(np.uint8).reshape(MAX_DECODED, inputs),
            codes.view(np.uint32).reshape(MAX_DECODED, inputs // 4),
            scales.reshape(MAX_DECODED, inputs // BLOCK),
        )
        self.token_scales, self.narrowed = self._zeros(capacity), self._zeros(capacity * inputs)
        self.unpacked = self._zeros(min(outputs * inputs, max(UNPACKED_BYTES // 4, BLOCK * inputs)))
        heads = [(x.output.width, x.inputs[3].head_size) for x in nodes if x.operation == "attention"]
        self.partials = self._zeros(
            capacity * max((w // size * (padded(size) + 2) for w, size in heads), default=1)
        )

    def __getitem__(self, operand: Any) -> Any:
        """A tensor or a weight, as kernels take it."""
        if isinstance(operand, Tensor):
            return self._tensors[operand]
        return self._weights[id(operand.data if isinstance(operand, Matrix) else operand)]

    def _zeros(self, floats: int) -> Array:
        return cuda.to_device(np.zeros(floats, np.float32), self._stream)

    def _upload(self, weight: Matrix | np.ndarray) -> Any:
        if isinstance(weight, np.ndarray):  # as a tensor of one row
            return cuda.to_device(padded_floats(weight)[None], self._stream)
        data = cuda.to_device(weight.data, self._stream)
        tiles, blocks = (padded(size) // BLOCK for size in weight.shape)
        words = weight.format.block.itemsize // 4
        return Tiles(
            data.view(np.uint32).reshape(tiles, blocks, words),
            data.view(np.float16).reshape(tiles, blocks, 2 * words),
        )


def shaped(scratch: Array, dtype: type, *shape: int) -> Array:
    """The start of a flat array."""
    return scratch.view(dtype)[: math.prod(shape)].reshape(*shape)
