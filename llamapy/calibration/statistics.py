"""What a matrix is given and what it ought to give, summed over tokens."""

import numpy as np

from ..errors import Error
from ..sampling.logprobs import NOT_FINITE

# Damping adds to each input's energy, as if it had noise of its own. That keeps a fit from trusting what
# the text shows of rare directions. These are shares of the mean input's energy, and then of its own.
ROUNDING_DAMPING, CORRECTION_DAMPING = (0.02, 0.1, 0.0, 0.2), (0.5, 1.0, 0.0, 1.0)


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
        factor = linalg.cho_factor(
            self.covariance(CORRECTION_DAMPING).T, overwrite_a=True, check_finite=False
        )
        return linalg.cho_solve(factor, pulled.T, overwrite_b=True, check_finite=False).T

    def covariance(self, damping: tuple[float, ...] | None = None) -> np.ndarray:
        """(inputs, inputs), positive definite. An error e in a row costs e @ covariance @ e."""
        damped = self._covariance / self._mean_energy()
        np.fill_diagonal(damped, damped.diagonal() + self._damping(damping or ROUNDING_DAMPING))
        return damped

    def _damping(self, shares: tuple[float, ...]) -> np.ndarray:
        """(inputs,). The fewer tokens there are for each input, the more there is."""
        scarcity = len(self._covariance) / max(self.tokens, 1)
        energies = self._covariance.diagonal() / self._mean_energy()
        return shares[0] + shares[1] * scarcity + (shares[2] + shares[3] * scarcity) * energies

    def _mean_energy(self) -> float:
        return float(self._covariance.diagonal().mean()) or 1.0
