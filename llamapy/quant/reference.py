"""What quantising computes, in NumPy. The fast kernels are tested against these definitions.

Both functions take (rows, columns) float32, and return the values that the rounded numbers stand for.
"""

import numpy as np

from .formats import BLOCK, padded_floats


def rounded_to_int8(x: np.ndarray) -> np.ndarray:
    """As a matmul rounds its input: in each block, the largest magnitude becomes the code 127."""
    blocks = padded_floats(x).reshape(len(x), -1, BLOCK).astype(np.float64)
    scales = np.maximum(abs(blocks).max(axis=2, keepdims=True), 1e-30) / 127
    return (np.rint(blocks / scales) * scales).reshape(len(x), -1)[:, : x.shape[1]]


def rounded_to_q4_0(weights: np.ndarray) -> np.ndarray:
    """Codes go from -8 to 7, and are stored plus 8. Each block tries 16 ways to round, and keeps the best."""
    blocks = weights.reshape(-1, BLOCK)
    extreme = np.where(-blocks.min(axis=1) > blocks.max(axis=1), blocks.min(axis=1), blocks.max(axis=1))
    unit = (blocks * _inverse(extreme)[:, None])[:, :, None]  # (blocks, 32, 1), with the extreme at 1
    codes = _nearest_code(unit * (-7 - np.arange(16, dtype=np.float32) / 8))  # (blocks, 32, 16)
    # Fit a scale to each way by least squares, in which large weights count more.
    counted = codes * (unit**2 + 0.2)
    matches, squares = (counted * unit).sum(axis=1), (counted * codes).sum(axis=1) + 1e-30
    scales = matches / squares
    gains = matches * scales  # the larger, the smaller the error
    best = np.where(gains == gains.max(axis=1, keepdims=True), scales, -np.inf).max(axis=1)
    scale = (best * extreme).astype(np.float16).astype(np.float32)[:, None]  # as the block stores it
    return (_nearest_code(blocks * _inverse(scale)) * scale).reshape(weights.shape)


def _nearest_code(x: np.ndarray) -> np.ndarray:
    return np.rint(x).clip(-8, 7)


def _inverse(x: np.ndarray) -> np.ndarray:
    return 1 / np.where(x == 0, np.float32(np.inf), x)
