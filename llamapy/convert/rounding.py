"""Rounding a matrix to any format of `quant/scales.py`: the scale that errs least is kept for each run."""

import numpy as np

from ..backends.cpu.abi import Feedback, Levels, Trials
from ..backends.cpu.native import load_libraries
from ..errors import Error
from ..quant.formats import BLOCK, Format, padded
from ..quant.packing import pack
from ..quant.scales import SEARCHES, block_units, level_range, trials

NOT_STORABLE = "it holds NaN, infinity, or a value too large for the format"
LARGEST = 50_000  # of a weight, so that any minimum that is tried fits a half
EMPHASIS = 2.0  # with nothing known of the inputs, it measures best to let large weights count more


def round_rows(weights: np.ndarray, format: Format) -> np.ndarray:
    """(rows, columns) float32, in whole blocks, as stored rows."""
    units, run = checked_units(weights, format), format.run
    alone = Feedback(np.arange(run), np.ones(run, np.float32), np.zeros(1, np.float32), False)
    of_runs = units.reshape(-1, 2).repeat(format.columns // run, axis=0)
    codes, scales = round_runs(weights.reshape(-1, run), of_runs, format, trial_count(format), alone)
    return pack(format, codes.reshape(weights.shape), scales, units)


def trial_count(format: Format) -> int:
    return 18 if format.zero_point else 40  # a minimum is a second thing to search for


def checked_units(weights: np.ndarray, format: Format) -> np.ndarray:
    if not -LARGEST <= weights.min() <= weights.max() <= LARGEST:
        raise Error(NOT_STORABLE)
    return block_units(weights, format)


def round_runs(
    runs: np.ndarray, units: np.ndarray, format: Format, tries: int, feedback: Feedback
) -> tuple[np.ndarray, np.ndarray]:
    """For (count, run) weights and (count, 2) units: the codes, and each run's scale and minimum."""
    count, size = len(runs), padded(len(runs))
    runs = np.ascontiguousarray(
        runs if size == count else np.pad(runs, [(0, size - count), (0, 0)]), np.float32
    )
    codes, scales = np.empty(runs.shape, np.uint8), np.zeros((2, size), np.float32)
    scales[:, :count] = units.T
    limits = map(float, (*level_range(format), *SEARCHES[format].factors))
    levels = Levels(format.run, format.zero_point, bool(format.levels), *limits)
    tried = Trials(trials(format, tries), tries, 0.0 if feedback.is_used else EMPHASIS)
    arguments = codes, scales, runs, size, levels, tried, feedback, np.empty((4, BLOCK, BLOCK), np.float32)
    load_libraries("rounding")["rounding"].call("round_runs", *arguments)
    return codes[:count], np.ascontiguousarray(scales.T[:count])
