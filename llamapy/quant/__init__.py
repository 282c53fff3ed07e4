"""How weights are stored: `formats` defines floats and quantised blocks, `reference` and `scales` how numbers
are rounded to those, `packing` their bytes, `recipes` which matrix gets which, and `tiles` the order in
which the kernels read a matrix."""

from .formats import F32, Q4_0, Q8_0
from .tiles import tile, untile

__all__ = ["F32", "Q4_0", "Q8_0", "tile", "untile"]
