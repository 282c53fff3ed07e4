"""Changing the format of a checkpoint's weights as they are read. `dtypes` rounds them, and `memory` lays
them out for the kernels. `exporting.py` writes them to a file instead."""

from .dtypes import encode, matrix_of

__all__ = ["encode", "matrix_of"]
