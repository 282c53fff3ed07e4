"""Rounding a model to q4_0 so that it computes, on some text, what its source computes."""

from .calibrator import Calibration, Calibrator

__all__ = ["Calibration", "Calibrator"]
