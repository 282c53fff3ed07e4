"""Rounding with error feedback, after GPTQ: the columns still to be rounded make up for those that are.

With covariance = U @ U.T and U upper triangular, a row's error e costs |e @ U|². Term j of that sum
depends only on the columns up to j, so rounding them in turn can keep each term small.
"""

import numpy as np

from ..backends.cpu.abi import FEEDBACK_TRIALS
from ..backends.cpu.native import load_libraries
from ..errors import Error
from ..quant.formats import BLOCK, Q4_0, padded


def round_to_q4_0(weights: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """(outputs, inputs) weights as stored rows, for inputs of that positive definite covariance."""
    weights, covariance = _in_whole_blocks(weights, covariance)
    order = _strongest_first(covariance.diagonal())
    upper = np.linalg.cholesky(covariance[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
    feedback, costs = np.ascontiguousarray((upper / upper.diagonal()).T), upper.diagonal() ** 2

    blocks = np.empty((len(weights), len(order) // BLOCK, Q4_0.row.itemsize), np.uint8)
    errors = np.empty(weights.shape[::-1], np.float32)  # (inputs, outputs), in the order of rounding
    for start in range(0, len(order), BLOCK):
        turn = slice(start, start + BLOCK)
        index, inner_order = order[start] // BLOCK, order[turn] % BLOCK
        original = weights[:, index * BLOCK : (index + 1) * BLOCK]
        # The block as it would best make up for the earlier ones, if it needed no rounding itself.
        inner_feedback, aim = feedback[turn, turn].copy(), original.copy()
        shift = np.linalg.inv(inner_feedback) @ (feedback[turn, :start] @ errors[:start])
        aim[:, inner_order] += shift.T
        blocks[:, index] = rounded = _round_blocks(aim, inner_order, inner_feedback, costs[turn])
        errors[turn] = (original - Q4_0.decode(rounded))[:, inner_order].T
    return blocks.reshape(len(weights), -1)


def _in_whole_blocks(weights: np.ndarray, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    size = len(covariance)
    if spare := padded(size) - size:
        weights, covariance = np.pad(weights, [(0, 0), (0, spare)]), np.pad(covariance, (0, spare))
        np.fill_diagonal(covariance[size:, size:], 1e-6)
    return weights.astype(np.float32, copy=False), covariance.astype(np.float32, copy=False)


def _strongest_first(energies: np.ndarray) -> np.ndarray:
    """The inputs that matter most get the most others to make up for them. A block's stay together,
    so that its scale can be chosen when its turn comes."""
    by_block = -energies.reshape(-1, BLOCK)
    blocks = by_block.sum(axis=1).argsort(kind="stable")
    return (blocks[:, None] * BLOCK + by_block[blocks].argsort(axis=1, kind="stable")).ravel()


def _round_blocks(aim: np.ndarray, order: np.ndarray, feedback: np.ndarray, costs: np.ndarray) -> np.ndarray:
    blocks = np.empty((len(aim), Q4_0.row.itemsize), np.uint8)
    scratch = np.empty((2 * BLOCK + 1, FEEDBACK_TRIALS), np.float32)
    arguments = blocks, aim, aim.size, order.astype(np.int64), feedback, costs, scratch
    if not load_libraries("calibrate")["calibrate"].call("round_with_feedback", *arguments):
        raise Error("calibration made a weight too large for q4_0; export without --calibrate")
    return blocks
