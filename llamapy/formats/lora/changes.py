"""What an adapter does to one tensor. The result is computed as its rows are read.

LoRA (arxiv.org/abs/2106.09685) adds a product of two thin matrices: W + scale * B @ A.
DoRA (arxiv.org/abs/2402.09353) then stretches each output's weights to a length that it has learnt.
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from ...errors import Error
from .. import views
from ..checkpoint import StoredTensor
from ..diagnose import about


@dataclass(frozen=True, eq=False)
class Lora:
    file: Path
    key: str  # of the tensor that it changes
    a: StoredTensor  # (experts * rank, inputs)
    b: StoredTensor  # (outputs, rank * experts)
    rank: int
    scale: float
    transposed: bool  # the tensor's rows are the inputs, as an embedding's are
    magnitude: StoredTensor | None  # DoRA's, (outputs,)

    def merged(self, base: StoredTensor) -> StoredTensor:
        self._check_fits(base)

        def read(expert: int, start: int, stop: int) -> np.ndarray:
            left, right = _factors(self)
            # Summed in float64, so that the result does not depend on the order in which BLAS adds.
            update = left[expert, start:stop] @ (right[expert] * np.float64(self.scale))
            return update + base.values(expert * base.height + start, expert * base.height + stop)

        summed = views.computed_by_matrix(base.shape, read)
        return self._stretched(summed, self.magnitude) if self.magnitude else summed

    def _stretched(self, summed: StoredTensor, magnitude: StoredTensor) -> StoredTensor:
        @cache
        def column_norms() -> np.ndarray:
            squares = (np.square(summed.values(*rows), dtype=float).sum(axis=0) for rows in summed.chunks())
            return np.sqrt(sum(squares))

        def read(start: int, stop: int) -> np.ndarray:
            rows = summed.values(start, stop)
            if self.transposed:
                lengths, norms = magnitude.array(), column_norms()
            else:
                lengths, norms = magnitude.values(start, stop), np.linalg.norm(rows, axis=1, keepdims=True)
            return rows * (lengths / np.where(norms, norms, 1))

        return views.computed(summed.shape, read)

    def _check_fits(self, base: StoredTensor) -> None:
        outputs, inputs = (base.columns, base.height) if self.transposed else (base.height, base.columns)
        inner = self.rank * base.rows // base.height
        parts = [("A", self.a, (inner, inputs)), ("B", self.b, (outputs, inner))]
        for name, tensor, shape in [*parts, ("magnitude", self.magnitude, (outputs,))]:
            if tensor and (tensor.shape != shape or len(base.shape) < 2):
                found = f"the {name} of {self.key} is {tensor.shape}, but rank {self.rank} makes it {shape}"
                raise Error(f"{found} in this model; give the model that the adapter was trained on")


@lru_cache(maxsize=4)  # every chunk of a tensor needs them
def _factors(lora: Lora) -> tuple[np.ndarray, np.ndarray]:
    """(experts, rows, rank) and (experts, rank, columns), whose product is the update."""
    with about(lora.file):
        a, b = lora.a.array(), lora.b.array()
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise Error(f"the adapter of {lora.key} holds NaN or infinity; its training has diverged")
    a, b = a.reshape(-1, lora.rank, a.shape[1]), b.reshape(len(b), lora.rank, -1).transpose(2, 0, 1)
    return (a.mT, b.mT) if lora.transposed else (b, a)


@dataclass(frozen=True)
class TrainedRows:
    """Some tokens' rows, in place of the base model's."""

    key: str
    ids: list[int]
    rows: StoredTensor  # (len(ids), dim)

    def merged(self, base: StoredTensor) -> StoredTensor:
        if (
            self.rows.shape != (len(self.ids), *base.shape[1:])
            or max(self.ids, default=base.rows) >= base.rows
        ):
            raise Error(f"trainable_token_indices does not fit {self.key}, which is {base.shape}")
        ids = np.array(self.ids)

        def read(start: int, stop: int) -> np.ndarray:
            values = base.values(start, stop).copy()
            if (here := (start <= ids) & (ids < stop)).any():
                values[ids[here] - start] = self.rows.array()[here]
            return values

        return views.computed(base.shape, read)
