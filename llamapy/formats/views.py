"""Stored tensors seen in another order or grouping. Nothing is read until a view's rows are.

Whole rows move as they are stored, so quantised weights keep their bytes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from ..errors import Error
from ..families.assembly import Shape
from ..quant.formats import BF16, BLOCK, F16, F32, Q8_0, Format
from .checkpoint import StoredTensor


def with_height(shape: Shape, height: int) -> Shape:
    return (height,) if len(shape) == 1 else (*shape[:-2], height, shape[-1])


def _by_matrix(format: Format, shape: Shape, read: Callable[[int, int, int], np.ndarray]) -> StoredTensor:
    """`read(expert, start, stop)` gives some rows of one matrix."""

    def read_any(start: int, stop: int) -> np.ndarray:
        height = view.height
        parts = [
            read(expert, max(start - expert * height, 0), min(stop - expert * height, height))
            for expert in range(start // height, -(-stop // height))
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    view = StoredTensor(shape, format, read_any)
    return view


def _rows(tensor: StoredTensor, expert: int, start: int, stop: int) -> np.ndarray:
    return tensor.read(expert * tensor.height + start, expert * tensor.height + stop)


def picked(tensor: StoredTensor, rows: np.ndarray) -> StoredTensor:
    """Those rows of each matrix, in that order."""

    def read(expert: int, start: int, stop: int) -> np.ndarray:
        wanted = rows[start:stop]
        first, last = int(wanted.min()), int(wanted.max())
        return _rows(tensor, expert, first, last + 1)[wanted - first]

    return _by_matrix(tensor.format, with_height(tensor.shape, len(rows)), read)


def joined(tensors: list[StoredTensor]) -> StoredTensor:
    """In each matrix, the rows of one tensor and then those of the next."""
    _check_one_format(tensors)

    def read(expert: int, start: int, stop: int) -> np.ndarray:
        parts = []
        for tensor in tensors:
            if start < tensor.height and stop > 0:
                parts.append(_rows(tensor, expert, max(start, 0), min(stop, tensor.height)))
            start, stop = start - tensor.height, stop - tensor.height
        return np.concatenate(parts)

    return _by_matrix(tensors[0].format, with_height(tensors[0].shape, sum(x.height for x in tensors)), read)


def stacked(experts: list[StoredTensor]) -> StoredTensor:
    _check_one_format(experts)
    shape = len(experts), *experts[0].shape
    return _by_matrix(experts[0].format, shape, lambda expert, start, stop: experts[expert].read(start, stop))


def one_expert(tensor: StoredTensor, expert: int) -> StoredTensor:
    return StoredTensor(
        tensor.shape[1:], tensor.format, lambda start, stop: _rows(tensor, expert, start, stop)
    )


def transposed(tensor: StoredTensor) -> StoredTensor:
    """Each expert's matrix of floats."""
    experts, height, columns = tensor.shape

    def read(expert: int, start: int, stop: int) -> np.ndarray:
        numbers = _whole_matrix(tensor.read, expert, height).view(f"V{tensor.format.row_bytes(1)}")
        return np.ascontiguousarray(numbers[:, start:stop].T).view(np.uint8)

    return _by_matrix(tensor.format, (experts, columns, height), read)


@lru_cache(maxsize=2)  # any of its columns takes reading it all
def _whole_matrix(read: Callable[[int, int], np.ndarray], expert: int, height: int) -> np.ndarray:
    return np.ascontiguousarray(read(expert * height, (expert + 1) * height))


def recomputed(tensor: StoredTensor, shape: Shape, offset: float = 0) -> StoredTensor:
    """A small tensor's numbers in another shape, with an offset added."""

    def read(start: int, stop: int) -> np.ndarray:
        return (tensor.array() + np.float32(offset)).reshape(view.rows, -1)[start:stop].view(np.uint8)

    view = StoredTensor(shape, F32, read)
    return view


def computed(shape: Shape, values: Callable[[int, int], np.ndarray]) -> StoredTensor:
    """In float32. `values(start, stop)` gives the numbers of some rows."""
    return StoredTensor(
        shape, F32, lambda *rows: np.ascontiguousarray(values(*rows), np.float32).view(np.uint8)
    )


def computed_by_matrix(shape: Shape, values: Callable[[int, int, int], np.ndarray]) -> StoredTensor:
    """The same, where `values(expert, start, stop)` gives some rows of one matrix."""
    return computed(shape, _by_matrix(F32, shape, values).read)


def widened(tensor: StoredTensor) -> StoredTensor:
    return computed(tensor.shape, tensor.values)


@dataclass
class _Rounded(StoredTensor):
    exact: StoredTensor = field(kw_only=True)

    def values(self, start: int, stop: int) -> np.ndarray:
        return self.exact.values(start, stop)


def rounded(exact: StoredTensor, format: Format) -> StoredTensor:
    """Computed weights, as if they were stored in a float format or q8_0. A conversion to any other format
    starts from their exact values, so that they are rounded only once."""

    def read(start: int, stop: int) -> np.ndarray:
        values = exact.values(start, stop)
        if not np.abs(values).max() <= float(np.finfo(np.float32 if format is BF16 else np.float16).max):
            raise Error(f"the weights hold NaN, infinity, or a value too large for {format.name}")
        if format is Q8_0:
            import gguf

            whole_blocks = np.pad(values, [(0, 0), (0, -exact.columns % BLOCK)])
            return gguf.quantize(whole_blocks, gguf.GGMLQuantizationType.Q8_0)
        from ml_dtypes import bfloat16

        return values.astype(np.float16 if format is F16 else bfloat16).view(np.uint8)

    return exact if format is F32 else _Rounded(exact.shape, format, read, exact=exact)


def _check_one_format(tensors: list[StoredTensor]) -> None:
    if len(names := sorted({tensor.format.name for tensor in tensors})) > 1:
        raise Error(f"weights in {' and '.join(names)} belong in one tensor, which has one type")
