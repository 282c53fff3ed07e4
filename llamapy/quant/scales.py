"""Which scales are worth trying on a run of weights, for each format that can be written.

A trial is a reach and a shift. With a zero point, the run's extreme weight lands at the level `reach`. With
a minimum, the run spans `reach` levels, and its middle lands `shift` above the middle level.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from .formats import IQ4_NL, IQ4_XS, Q4_0, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0, Format


class Search(NamedTuple):
    error: float  # the mean square that it leaves, in thousandths of normally distributed weights' own
    reaches: tuple[float, float]
    other_side: tuple[float, float] | None = None  # the levels above zero, which do not reach as far
    factors: tuple[int, int] = (
        0,
        0,
    )  # the lowest and the highest, if a run's scale is a factor of the block's


SEARCHES = {
    Q8_0: Search(0.022, (-120, -127.4), (120, 127.4)),
    Q4_0: Search(6.6, (-7, -9), (6, 8)),
    Q5_0: Search(1.6, (-14.3, -17), (14, 15.7)),
    Q5_1: Search(1.1, (29.5, 32.3)),
    Q4_K: Search(4.9, (14, 16.4), factors=(0, 63)),
    Q5_K: Search(1.2, (29, 32.3), factors=(0, 63)),
    Q6_K: Search(0.29, (-28.5, -32.7), (29, 31.5), (-128, 127)),
    IQ4_NL: Search(5.4, (-105, -142), (98, 126)),
    IQ4_XS: Search(5.6, (-100, -142), (95, 126), (-32, 31)),
}


def level_range(format: Format) -> tuple[int, int]:
    """The lowest and the highest `code - zero_point`."""
    levels = format.levels or range(-format.zero_point, 2**format.bits - format.zero_point)
    return max(min(levels), -127), max(levels)  # llama.cpp's kernels cannot negate -128


@cache
def trials(format: Format, count: int) -> np.ndarray:
    """(count, 2): reaches and shifts, spread evenly."""
    search = SEARCHES[format]
    if search.other_side:
        reaches = np.r_[_spread(search.reaches, count - count // 3), _spread(search.other_side, count // 3)]
        return np.stack([reaches, np.zeros(count)], axis=1, dtype=np.float32)
    shifts = ((np.arange(count) * 0.618034) % 1 - 0.5) * 0.9  # the golden ratio leaves no large gap
    return np.stack([_spread(search.reaches, count), shifts], axis=1, dtype=np.float32)


def _spread(ends: tuple[float, float], count: int) -> np.ndarray:
    return np.linspace(ends[0], ends[1], count)


def block_units(weights: np.ndarray, format: Format) -> np.ndarray:
    """(rows, blocks, 2): each block's own scale and minimum, of which its runs take whole multiples.

    The widest run gets the largest factor. Formats without factors get zeros.
    """
    blocks = weights.reshape(len(weights), -1, format.columns)
    units, (lowest, highest) = np.zeros((*blocks.shape[:2], 2), np.float32), SEARCHES[format].factors
    if lowest:
        low, high = blocks.min(axis=2), blocks.max(axis=2)
        units[..., 0] = np.where(-low > high, low, high) / (level_range(format)[0] * lowest)
    elif highest:
        runs = blocks.reshape(*blocks.shape[:2], -1, format.run)
        low, high = np.minimum(runs.min(axis=3), 0), runs.max(axis=3)
        units[..., 0] = (high - low).max(axis=2) / (level_range(format)[1] * highest)
        units[..., 1] = low.min(axis=2) / highest
    # A very small half is coarse. Rounded towards zero, it would cut off the widest run.
    return (units + np.sign(units) * 2.0**-25).astype(np.float16).astype(np.float32)
