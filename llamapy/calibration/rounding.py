"""Rounding with error feedback, after GPTQ: the columns still to be rounded make up for those that are.

With covariance = U @ U.T and U upper triangular, a row's error e costs |e @ U|². Term j of that sum
depends only on the columns up to j, so rounding them in turn can keep each term small.
"""

import numpy as np

from ..backends.cpu.abi import Feedback
from ..convert.rounding import checked_units, round_runs
from ..quant.formats import BLOCK, Format, padded, padded_floats
from ..quant.packing import pack

TRIALS = 32  # scales that each run tries
PANEL = 256  # columns that take the feedback of all earlier ones in one product, which is then a fast one


class FeedbackRounder:
    """For any matrix that has inputs of that positive definite covariance, in any of those formats."""

    def __init__(self, covariance: np.ndarray, formats: list[Format]) -> None:
        from scipy import linalg

        size = len(covariance)
        if spare := padded(size) - size:
            covariance = np.pad(covariance, (0, spare))
            np.fill_diagonal(covariance[size:, size:], 1e-6)
        self._order = _strongest_first(covariance.diagonal(), min(format.run for format in formats))
        backwards = self._order[::-1]
        reordered = covariance.take(backwards, axis=0).take(backwards, axis=1).astype(np.float32, copy=False)
        upper = linalg.cholesky(reordered.T, lower=True, overwrite_a=True, check_finite=False)[::-1, ::-1]
        self._shares, self._costs = np.ascontiguousarray((upper / upper.diagonal()).T), upper.diagonal() ** 2

    def round(self, weights: np.ndarray, format: Format) -> np.ndarray:
        """(outputs, inputs) weights as stored rows."""
        weights, run = padded_floats(weights), format.run
        units, (outputs, inputs) = checked_units(weights, format), weights.shape
        codes, scales = np.empty(weights.shape, np.uint8), np.empty((outputs, inputs // run, 2), np.float32)
        errors = np.empty((inputs, outputs), np.float32)  # in the order of rounding
        for start in range(0, inputs, run):
            turn, index, panel = slice(start, start + run), self._order[start] // run, start // PANEL * PANEL
            if start == panel:
                owed = self._shares[panel : panel + PANEL, :panel] @ errors[:panel]
            due = owed[start - panel :][:run] + self._shares[turn, panel:start] @ errors[panel:start]
            # The run as it would best make up for the earlier ones, if it needed no rounding itself.
            columns, order = slice(index * run, (index + 1) * run), self._order[turn] % run
            shares, aim = self._shares[turn, turn].copy(), weights[:, columns].copy()
            aim[:, order] += (np.linalg.inv(shares) @ due).T
            feedback = Feedback(order, self._costs[turn], shares, True)
            own_units = units[:, columns.start // format.columns]
            codes[:, columns], scales[:, index] = own, fit = round_runs(
                aim, own_units, format, TRIALS, feedback
            )
            rounded = (own - np.float32(format.zero_point)) * fit[:, :1] + fit[:, 1:]
            errors[turn] = (weights[:, columns] - rounded).T[order]
        return pack(format, codes, scales, units)


def _strongest_first(energies: np.ndarray, run: int) -> np.ndarray:
    """The inputs that matter most get the most others to make up for them. Those under one scale stay
    together, so that it can be chosen when their turn comes."""
    of_runs, of_blocks = (energies.reshape(-1, size).sum(axis=1).repeat(size) for size in (run, BLOCK))
    columns = np.arange(len(energies))
    return np.lexsort((-energies, columns // run, -of_runs, columns // BLOCK, -of_blocks))
