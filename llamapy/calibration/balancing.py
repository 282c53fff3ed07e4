"""Giving a strong input larger weights, which rounding then treats more finely, after AWQ.

The weights that make that input shrink by as much, so the model computes the same.
"""

import numpy as np

from ..convert.dtypes import encode
from ..families import FAMILIES
from ..formats.checkpoint import StoredTensor, Tensors
from ..model import Config
from ..quant.formats import Q4_0

STRENGTH = 0.07  # small, because a column that grows makes the rest of its block round worse


def balance(
    config: Config, tensors: Tensors, name: str, weights: np.ndarray, energies: np.ndarray
) -> np.ndarray:
    """(inputs,) factors for that matrix's columns. The `tensors` that make its input are divided by them."""
    layer, _, role = name.rpartition(".")
    squares = np.square(weights) + 1e-30
    shares = (squares / squares.mean(axis=1, keepdims=True)).mean(axis=0)  # each row has scales of its own
    logs = STRENGTH * np.log(energies / (shares + 0.01))
    of_makers = factors = np.exp(logs - logs.mean())
    if role == "wo":  # the query heads of a group all read the same values
        by_group = factors.reshape(config.n_kv_heads, -1, config.head_size)
        of_makers = by_group.mean(axis=1, keepdims=True)
        factors = np.broadcast_to(of_makers, by_group.shape).ravel()
    for maker in (f"{layer}.{maker}" for maker in FAMILIES[config.family].input_scalers[role]):
        if maker in tensors:
            tensors[maker] = _rows_divided(tensors[maker], of_makers.reshape(-1, 1))
    return factors


def _rows_divided(tensor: StoredTensor, divisors: np.ndarray) -> StoredTensor:
    if tensor.format is Q4_0:  # only the scales change, so the codes need no second rounding
        rows = tensor.read(0, len(divisors)).copy()
        scales = rows.view(Q4_0.row)["scale"].view(np.float16)
        scales /= divisors[:, None]
    else:
        rows = encode(tensor.values(0, len(divisors)) / divisors, tensor.format)
    return StoredTensor.in_memory(rows, tensor.shape, tensor.format)
