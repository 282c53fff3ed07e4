"""Rounding a model to few bits so that it computes, on some text, what its source computes."""

from .calibrator import Calibration, calibrated, check_calibratable

__all__ = ["Calibration", "calibrated", "check_calibratable"]
