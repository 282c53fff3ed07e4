"""Giving a strong input larger weights, which rounding then treats more finely, after AWQ.

The weights that make that input shrink by as much, so the model computes the same.
"""

import numpy as np

from ..convert.dtypes import encode
from ..families import FAMILIES
from ..formats.checkpoint import StoredTensor, Tensors
from ..model import Config
from .spill import Spill

STRENGTH = 0.1  # small, because a column that grows makes the rest of its block round worse


def balance(
    config: Config, source: Tensors, rounded: Tensors, names: list[str], energies: np.ndarray, spill: Spill
) -> np.ndarray:
    """(inputs,) factors for those matrices' columns. The `rounded` tensors that make their input are divided
    by them. They are all 1 where the family names no such tensors."""
    layer, _, role = names[0].rpartition(".")
    if not (makers := FAMILIES[config.family].input_scalers.get(role)):
        return np.ones_like(energies)
    squares = np.square(np.concatenate([source[name].array() for name in names])) + 1e-30
    shares = (squares / squares.mean(axis=1, keepdims=True)).mean(axis=0)  # each row has scales of its own
    logs = STRENGTH * np.log(energies / (shares + 0.01))
    of_makers = factors = np.exp(logs - logs.mean())
    if role == "wo":  # the query heads of a group all read the same values
        by_group = factors.reshape(config.n_kv_heads, -1, config.head_size)
        of_makers = by_group.mean(axis=1, keepdims=True)
        factors = np.broadcast_to(of_makers, by_group.shape).ravel()
    for maker in (f"{layer}.{maker}" for maker in makers):
        if tensor := rounded.get(maker):
            rows = _rows_divided(tensor, of_makers.reshape(-1, 1))
            rounded[maker] = spill.store(rows, tensor.shape, tensor.format)
    return factors


def _rows_divided(tensor: StoredTensor, divisors: np.ndarray) -> np.ndarray:
    if not tensor.format.quantized:
        return encode(tensor.values(0, len(divisors)) / divisors, tensor.format)
    rows = tensor.read(0, len(divisors)).copy()
    blocks = rows.view(tensor.format.row)
    for field in {"scale", "minimum"} & set(blocks.dtype.names or ()):  # the codes need no second rounding
        halves = blocks[field].view(np.float16)
        halves /= divisors[:, None]
    return rows
