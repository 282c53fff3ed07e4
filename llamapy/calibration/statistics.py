"""What a matrix is given and what it ought to give, summed over tokens."""

from typing import NamedTuple

import numpy as np

from ..errors import Error
from ..sampling.logprobs import NOT_FINITE


class Damping(NamedTuple):
    """It adds to each input's energy, as if that had noise of its own. So a fit does not trust what the text
    shows of rare directions. The last two are multiplied by the inputs for each token."""

    always: float  # a share of the mean input's energy
    of_mean: float
    of_own: float


ROUNDING_DAMPING, CORRECTION_DAMPING = Damping(0.1, 1.3, 3), Damping(0.7, 6, 8)


class Statistics:
    """These two sums are all that the squared error of any weights, on all the tokens, depends on."""

    def __init__(self, outputs: int, inputs: int) -> None:
        self.tokens = 0
        self._covariance = np.zeros((inputs, inputs), np.float32)
        self._correlation = np.zeros((outputs, inputs), np.float32)

    def add(self, given: np.ndarray, wanted: np.ndarray | None = None) -> None:
        """(tokens, inputs) and (tokens, outputs)"""
        self.tokens += len(given)
        self._covariance += given.T @ given
        if wanted is not None:
            self._correlation += wanted.T @ given
        if not (np.isfinite(self._covariance.trace()) and np.isfinite(self._correlation).all()):
            raise Error(NOT_FINITE)

    def corrected(self, weights: np.ndarray) -> np.ndarray:
        """The (outputs, inputs) weights near these that best give what is wanted. They undo some of the
        errors that earlier layers have put into the inputs."""
        from scipy import linalg  # NumPy would work in float64, at half the speed

        pulled = self._correlation / self._mean_energy() + weights * self._damping(CORRECTION_DAMPING)
        damped = self.covariance(CORRECTION_DAMPING).T  # the same, in the order that LAPACK needs no copy of
        factor = linalg.cho_factor(damped, lower=True, overwrite_a=True, check_finite=False)
        return linalg.cho_solve(factor, pulled.T, overwrite_b=True, check_finite=False).T

    def covariance(self, damping: Damping = ROUNDING_DAMPING) -> np.ndarray:
        """(inputs, inputs), positive definite. An error e in a row costs e @ covariance @ e."""
        damped = self._covariance / self._mean_energy()
        np.fill_diagonal(damped, damped.diagonal() + self._damping(damping))
        return damped

    def _damping(self, damping: Damping) -> np.ndarray:
        """(inputs,). The fewer tokens there are for each input, the more there is."""
        scarcity = len(self._covariance) / max(self.tokens, 1)
        energies = self._covariance.diagonal() / self._mean_energy()
        return damping.always + scarcity * (damping.of_mean + damping.of_own * energies)

    def _mean_energy(self) -> float:
        return float(self._covariance.diagonal().mean()) or 1.0
