"""What a matrix is given and what it ought to give, summed over tokens."""

import numpy as np

from ..errors import Error
from ..sampling.logprobs import NOT_FINITE

# Both are shares of the mean input's energy, added to every input's, as if each had noise of its own.
# They keep a fit from trusting what the text shows of rare directions.
ROUNDING_DAMPING, CORRECTION_DAMPING = 0.1, 0.8


class Statistics:
    """These two sums are all that the squared error of any weights, on all the tokens, depends on."""

    def __init__(self, outputs: int, inputs: int) -> None:
        self._covariance = np.zeros((inputs, inputs), np.float32)
        self._correlation = np.zeros((outputs, inputs), np.float32)

    def add(self, given: np.ndarray, wanted: np.ndarray) -> None:
        """(tokens, inputs) and (tokens, outputs)"""
        self._covariance += given.T @ given
        self._correlation += wanted.T @ given

    def corrected(self, weights: np.ndarray) -> np.ndarray:
        """The (outputs, inputs) weights near these that best give what is wanted. They undo some of the
        errors that earlier layers have put into the inputs."""
        if not (np.isfinite(self._covariance).all() and np.isfinite(self._correlation).all()):
            raise Error(NOT_FINITE)
        shortfall = (self._correlation - weights @ self._covariance) / self._mean_energy()
        return weights + np.linalg.solve(self.covariance(CORRECTION_DAMPING), shortfall.T).T

    def covariance(self, damping: float = ROUNDING_DAMPING) -> np.ndarray:
        """(inputs, inputs), positive definite. An error e in a row costs e @ covariance @ e."""
        damped = self._covariance / self._mean_energy()
        np.fill_diagonal(damped, damped.diagonal() + damping)
        return damped

    def _mean_energy(self) -> float:
        return float(self._covariance.diagonal().mean()) or 1.0
