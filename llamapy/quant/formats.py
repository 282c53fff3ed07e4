"""The weight formats: how a block of numbers is stored, and what its bytes mean."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

BLOCK = 32


def padded(size: int, multiple: int = BLOCK) -> int:
    return -(-size // multiple) * multiple


def padded_floats(values: np.ndarray) -> np.ndarray:
    """As float32, with zeros to fill the last block of each row."""
    return np.pad(values.astype(np.float32), [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % BLOCK)])


def aligned_zeros(size: int) -> np.ndarray:
    """`size` zero bytes that start a cache line. The system provides the memory as it is touched."""
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


@dataclass(frozen=True)
class Format:
    """Floats are stored as they are. A quantised weight is `(code - zero_point) * scale`, or, where there
    is no zero point, `code * scale + minimum`. Names and fields are GGUF's."""

    name: str
    fields: tuple[tuple[str, type, int], ...]  # (name, element, count): what one row has in a block
    columns: int = BLOCK  # of a block
    zero_point: int = 0
    run: int = BLOCK  # weights under one scale
    bits: int = 0  # of a code

    @property
    def quantized(self) -> bool:
        return self.fields[0][0] != "values"

    @cached_property
    def row(self) -> np.dtype:
        """One row of a block, as files store it."""
        return np.dtype([(name, element, (count,)) for name, element, count in self.fields])

    @cached_property
    def block(self) -> np.dtype:
        """A block as the kernels read it: the codes come first, and each element once for every row."""
        fields = sorted(self.fields, key=lambda field: field[0] != "codes")
        return np.dtype([(name, element, (count, BLOCK)) for name, element, count in fields])

    def row_bytes(self, columns: int) -> int:
        whole = padded(columns, self.columns) if self.quantized else columns
        return whole * self.row.itemsize // self.columns

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """In the kernels' order, where a vector is flat and a matrix, or each expert's, is in tiles."""
        if len(shape) == 1:
            return self.row_bytes(shape[0])
        *experts, rows, columns = shape
        return math.prod(experts) * padded(rows) * self.row_bytes(padded(columns))

    def decode(self, rows: np.ndarray) -> np.ndarray:
        """Stored rows, (rows, bytes), as (rows, columns) float32."""
        if self.quantized:
            import gguf

            with np.errstate(all="ignore"):
                return gguf.dequantize(rows, gguf.GGMLQuantizationType[self.name.upper()])
        if self is BF16:  # the top half of a float32
            return np.left_shift(rows.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        return rows.view(np.float16 if self is F16 else np.float32).astype(np.float32, copy=False)


_WORD, _HALF = np.uint32, np.uint16  # a word is what a vector lane holds: four codes, or eight of 4 bits
_SCALE, _MINIMUM = ("scale", _HALF, 1), ("minimum", _HALF, 1)

F32 = Format("f32", (("values", _WORD, 32),))
F16 = Format("f16", (("values", _HALF, 32),))
BF16 = Format("bf16", (("values", _WORD, 16),))
Q8_0 = Format("q8_0", (_SCALE, ("codes", _WORD, 8)), zero_point=128, bits=8)
Q4_0 = Format("q4_0", (_SCALE, ("codes", _WORD, 4)), zero_point=8, bits=4)
Q4_1 = Format("q4_1", (_SCALE, _MINIMUM, ("codes", _WORD, 4)), bits=4)
Q5_0 = Format("q5_0", (_SCALE, ("fifth_bits", _WORD, 1), ("codes", _WORD, 4)), zero_point=16, bits=5)
Q5_1 = Format("q5_1", (_SCALE, _MINIMUM, ("fifth_bits", _WORD, 1), ("codes", _WORD, 4)), bits=5)
# The K formats quantise the scales too: each run's is a small whole factor times the block's.
Q4_K = Format("q4_k", (_SCALE, _MINIMUM, ("factors", _WORD, 3), ("codes", _WORD, 32)), columns=256, bits=4)
Q5_K = Format("q5_k", (*Q4_K.fields[:3], ("high_bits", _WORD, 8), ("codes", _WORD, 32)), columns=256, bits=5)
_Q6_FIELDS = ("codes", _WORD, 32), ("high_bits", _WORD, 16), ("factors", _WORD, 4), _SCALE
Q6_K = Format("q6_k", _Q6_FIELDS, columns=256, zero_point=32, run=16, bits=6)
# A code picks one of these numbers, and the scale is 2^(exponent - 128). With 12 added, they have five bits.
FP4_NUMBERS = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
MXFP4 = Format("mxfp4", (("exponent", np.uint8, 1), ("codes", _WORD, 4)), zero_point=12, bits=5)
FORMATS = {f.name: f for f in (F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, MXFP4)}
