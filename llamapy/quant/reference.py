"""What quantising computes, in NumPy. The fast kernels are tested against these definitions.

A `rounded_` function takes (rows, columns) float32, and returns what the rounded numbers stand for.
"""

import numpy as np

from .formats import BLOCK, Format, padded_floats
from .scales import SEARCHES, block_units, level_range, trials

MIN_CACHED = 2.0**-14  # a smaller half has too few bits to be a scale


def rounded_to_int8(x: np.ndarray) -> np.ndarray:
    """As a matmul rounds its input: in each block, the largest magnitude becomes the code 127."""
    blocks = padded_floats(x).reshape(len(x), -1, BLOCK).astype(np.float64)
    scales = np.maximum(abs(blocks).max(axis=2, keepdims=True), 1e-30) / 127
    return (np.rint(blocks / scales) * scales).reshape(len(x), -1)[:, : x.shape[1]]


def cache_codes(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For a q8_0 KV cache: int8 codes, and for each run along the last axis, the size of the code 127.

    That size is one of the run's own numbers, as a half. So what was saved as halves gives the same codes.
    """
    largest = abs(runs).max(axis=-1, keepdims=True)
    sizes = np.where(largest < MIN_CACHED, 0, largest).astype(np.float16)
    codes = np.rint(np.nan_to_num(runs * (127 * _inverse(sizes.astype(np.float32)))))
    return codes.astype(np.int8), sizes


def cache_values(codes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return codes * sizes.astype(np.float32) / 127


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


def rounded_by_trials(weights: np.ndarray, format: Format, count: int, emphasis: float) -> np.ndarray:
    """The other formats: each run tries `count` scales, as its block can store them, and keeps the best."""
    runs = weights.reshape(-1, 1, format.run)
    units = block_units(weights, format).reshape(-1, 1, 2).repeat(format.columns // format.run, axis=0)
    (lowest, highest), factors = level_range(format), SEARCHES[format].factors
    reaches, shifts = trials(format, count).T[:, :, None]  # each (count, 1)

    def storable(value: np.ndarray, unit: np.ndarray) -> np.ndarray:
        if any(factors):
            return np.rint(value * _inverse(unit)).clip(*factors) * unit
        return value.astype(np.float16).astype(np.float32)

    low, high = runs.min(axis=2, keepdims=True), runs.max(axis=2, keepdims=True)
    low = np.minimum(low, 0) if any(factors) else low
    extreme = np.where(-low > high, low, high)
    scales = storable((extreme if format.zero_point else high - low) / reaches, units[..., :1])
    bases = storable((high + low) / 2 - scales * (highest / 2 + shifts), units[..., 1:]) * (
        not format.zero_point
    )
    levels = np.array(format.levels or range(lowest, highest + 1), np.float32)
    nearest = np.searchsorted((levels[1:] + levels[:-1]) / 2, (runs - bases) * _inverse(scales))
    rounded = levels[nearest] * scales + bases  # (runs, count, run)
    costs = (np.square(rounded - runs) * (1 + emphasis * np.square(runs * _inverse(extreme)))).sum(axis=2)
    return rounded[np.arange(len(runs)), costs.argmin(axis=1)].reshape(weights.shape)


def _nearest_code(x: np.ndarray) -> np.ndarray:
    return np.rint(x).clip(-8, 7)


def _inverse(x: np.ndarray) -> np.ndarray:
    return 1 / np.where(x == 0, np.float32(np.inf), x)
