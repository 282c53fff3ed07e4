"""Rounding runs of weights to any format's levels, by trying many scales on each.

A lane has a run of its own, so nothing is summed across lanes. Without feedback nothing is fused either, so
every CPU writes the same bytes.
"""

import numpy as np

from ....quant.formats import BLOCK, IQ4_NL
from ..abi import Bytes, Feedback, Floats, Levels, Trials
from .language import as_halves, inline
from .simd import (
    ROUNDER,
    Vector,
    fma,
    from_bits,
    gather_from,
    load,
    maximum,
    minimum,
    store,
    to_integer,
    where_less,
    zeros,
)

# IQ4's levels are whole numbers, so the nearest one changes only at multiples of a half.
_LEVELS = np.array(IQ4_NL.levels, np.float32)
_NEAREST = _LEVELS[np.searchsorted(_LEVELS[1:] + _LEVELS[:-1], np.arange(-256, 256) + 0.5)]
nearest_iq4 = gather_from(_NEAREST.view(np.int32).tolist())
SQUARE = BLOCK * BLOCK


def round_runs(
    codes: Bytes,
    scales: Floats,
    weights: Floats,
    count: int,
    levels: Levels,
    trials: Trials,
    feedback: Feedback,
    scratch: Floats,
) -> None:
    """`weights` and `codes` are (count, run), where count is a multiple of 32. `scales` is (2, count): it
    comes with each run's units, and leaves with its scale and minimum. The scratch is (4, 32, 32)."""
    columns, costs, errors, chosen = scratch, scratch + SQUARE, scratch + 2 * SQUARE, scratch + 3 * SQUARE
    for first in range(0, count, BLOCK):
        for lane in range(BLOCK):
            for j in range(levels.run):
                columns[j * BLOCK + lane] = weights[(first + lane) * levels.run + feedback.order[j]]
        low = high = load(columns, BLOCK)
        for j in range(1, levels.run):
            weight = load(columns + j * BLOCK, BLOCK)
            low, high = minimum(low, weight), maximum(high, weight)
        low = minimum(low, 0.0) if levels.highest_factor else low  # a factor cannot make a minimum positive
        extreme = where_less(high, -low, low, high)
        for j in range(levels.run):
            share = load(columns + j * BLOCK, BLOCK) * _inverse(extreme)
            store(costs + j * BLOCK, share * share * trials.emphasis + feedback.costs[j])

        scale_unit, minimum_unit = load(scales + first, BLOCK), load(scales + count + first, BLOCK)
        least, best_scale, best_base = zeros(1, BLOCK) + 3e38, zeros(1, BLOCK), zeros(1, BLOCK)
        for trial in range(trials.length):
            reach, shift, base = trials.pairs[2 * trial], trials.pairs[2 * trial + 1], zeros(1, BLOCK)
            scale = _storable(
                (extreme if levels.zero_point else high - low) / reach, scale_unit, levels, chosen
            )
            if not levels.zero_point:
                base = (high + low) * 0.5 - scale * (levels.highest * 0.5 + shift)
                base = _storable(base, minimum_unit, levels, chosen)
            cost = _round(chosen, columns, costs, errors, scale, base, levels, feedback)
            best_scale = where_less(cost, least, scale, best_scale)
            best_base, least = where_less(cost, least, base, best_base), minimum(least, cost)

        _round(chosen, columns, costs, errors, best_scale, best_base, levels, feedback)
        store(scales + first, best_scale)
        store(scales + count + first, best_base)
        for lane in range(BLOCK):
            for j in range(levels.run):
                code = int(chosen[j * BLOCK + lane]) + levels.zero_point
                codes[(first + lane) * levels.run + feedback.order[j]] = code


@inline
def _round(
    chosen: Floats,
    columns: Floats,
    costs: Floats,
    errors: Floats,
    scale: Vector,
    base: Vector,
    levels: Levels,
    feedback: Feedback,
) -> Vector:
    """Store each column's level, where the level 0 stands for `base`, and return the cost."""
    inverse, cost = _inverse(scale), zeros(1, BLOCK)
    for j in range(levels.run):
        aim = weight = load(columns + j * BLOCK, BLOCK) - base
        for i in range(j if feedback.is_used else 0):
            aim = fma(load(errors + i * BLOCK, BLOCK), feedback.shares[j * levels.run + i], aim)
        steps = minimum(
            maximum(levels.lowest, aim * inverse), levels.highest
        )  # in this order, a NaN is dropped
        if levels.is_iq4:
            level = from_bits(nearest_iq4(to_integer(steps + steps + 256.0)))
        else:
            level = steps + ROUNDER - ROUNDER
        miss = aim - level * scale
        cost = cost + miss * miss * load(costs + j * BLOCK, BLOCK)
        store(errors + j * BLOCK, weight - level * scale)
        store(chosen + j * BLOCK, level)
    return cost


@inline
def _storable(value: Vector, unit: Vector, levels: Levels, scratch: Floats) -> Vector:
    """The nearest that a block can hold: a whole factor times the unit, or else a half."""
    if levels.highest_factor:
        factor = minimum(maximum(value * _inverse(unit), levels.lowest_factor), levels.highest_factor)
        return (factor + ROUNDER - ROUNDER) * unit
    store(as_halves(scratch), value)
    return load(as_halves(scratch), BLOCK)


@inline
def _inverse(x: Vector) -> Vector:
    return where_less(x * x, 1e-36, 0.0, 1.0 / x)
