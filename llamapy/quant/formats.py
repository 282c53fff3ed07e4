"""The weight formats: how a block of numbers is stored, and what its bytes mean."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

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
    number: int  # of the type, in a GGUF file
    fields: tuple[tuple[str, type, int], ...]  # (name, element, count): what one row has in a block
    columns: int = BLOCK  # of a block
    zero_point: int = 0
    run: int = BLOCK  # weights under one scale
    bits: int = 0  # of a code
    levels: tuple[int, ...] = ()  # the values of `code - zero_point`, if they are looked up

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


def _words(**counts: int) -> tuple[tuple[str, type, int], ...]:
    return tuple((name, _WORD, count) for name, count in counts.items())


F32 = Format("f32", 0, _words(values=32))
F16 = Format("f16", 1, (("values", _HALF, 32),))
BF16 = Format("bf16", 30, _words(values=16))
Q8_0 = Format("q8_0", 8, (_SCALE, *_words(codes=8)), zero_point=128, bits=8)
Q4_0 = Format("q4_0", 2, (_SCALE, *_words(codes=4)), zero_point=8, bits=4)
Q4_1 = Format("q4_1", 3, (_SCALE, _MINIMUM, *_words(codes=4)), bits=4)
Q5_0 = Format("q5_0", 6, (_SCALE, *_words(fifth_bits=1, codes=4)), zero_point=16, bits=5)
Q5_1 = Format("q5_1", 7, (_SCALE, _MINIMUM, *_words(fifth_bits=1, codes=4)), bits=5)

# The K formats quantise the scales too: each run's is a small whole factor times the block's.
_Wide = partial(Format, columns=256)
Q2_K = _Wide("q2_k", 10, (*_words(factors=4, codes=16), _SCALE, _MINIMUM), run=16, bits=2)
Q3_K = _Wide("q3_k", 11, (*_words(high_bits=8, codes=16, factors=3), _SCALE), zero_point=4, run=16, bits=3)
Q4_K = _Wide("q4_k", 12, (_SCALE, _MINIMUM, *_words(factors=3, codes=32)), bits=4)
Q5_K = _Wide("q5_k", 13, (_SCALE, _MINIMUM, *_words(factors=3, high_bits=8, codes=32)), bits=5)
Q6_K = _Wide("q6_k", 14, (*_words(codes=32, high_bits=16, factors=4), _SCALE), zero_point=32, run=16, bits=6)

# Ternary weights are -1, 0 or 1. TQ1_0 has five in a byte, as digits in base 3.
TQ1_0 = _Wide("tq1_0", 34, (*_words(codes=13), _SCALE), zero_point=1, bits=2)
TQ2_0 = _Wide("tq2_0", 35, (*_words(codes=16), _SCALE), zero_point=1, bits=2)

# In these, four stored bits pick one of 16 `levels`. That plus the zero point is the code.
_FP4 = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
_IQ4 = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113  # closest where weights are
_Fp4 = partial(Format, zero_point=12, bits=5, levels=_FP4)
_Iq4 = partial(Format, zero_point=128, bits=8, levels=_IQ4)
MXFP4 = _Fp4("mxfp4", 39, (("exponent", np.uint8, 1), *_words(codes=4)))
NVFP4 = _Fp4("nvfp4", 40, _words(factors=1, codes=8), columns=64, run=16)
IQ4_NL = _Iq4("iq4_nl", 20, (_SCALE, *_words(codes=4)))
IQ4_XS = _Iq4("iq4_xs", 23, (_SCALE, ("high_bits", np.uint8, 2), *_words(factors=1, codes=32)), columns=256)


def _on_grid(
    name: str, number: int, levels: list[int], *fields: tuple[str, type, int], run: int = BLOCK
) -> Format:
    """One index picks the sizes of four or eight weights from a table, the grid. Their signs come apart."""
    top = max(levels)
    return _Wide(
        name, number, fields, zero_point=top, run=run, bits=(2 * top).bit_length(), levels=(*levels,)
    )


def _signed(*sizes: int) -> list[int]:
    return [sign * size for sign in (1, -1) for size in sizes + (0,) * (8 - len(sizes))]


_IQ1 = [8 * size + sign for sign in (1, -1) for size in (-1, 0, 1, 0, 0, 0, 0, 0)]
_IQ2, _IQ3_XXS, _IQ3_S = _signed(8, 25, 43), _signed(2, 6, 10, 14, 18, 22, 26, 31), _signed(*range(1, 16, 2))
IQ1_S = _on_grid("iq1_s", 19, _IQ1, _SCALE, *_words(codes=8, high_bits=4))
IQ1_M = _on_grid("iq1_m", 29, _IQ1, *_words(codes=8, high_bits=4, factors=2), run=16)
IQ2_XXS = _on_grid("iq2_xxs", 16, _IQ2, _SCALE, *_words(codes=16))
IQ2_XS = _on_grid("iq2_xs", 17, _IQ2, _SCALE, *_words(codes=16, factors=2), run=16)
IQ2_S = _on_grid("iq2_s", 22, _IQ2, _SCALE, *_words(codes=8, signs=8, high_bits=2, factors=2), run=16)
IQ3_XXS = _on_grid("iq3_xxs", 18, _IQ3_XXS, _SCALE, *_words(codes=16, signs=8))
IQ3_S = _on_grid("iq3_s", 21, _IQ3_S, _SCALE, *_words(codes=16, high_bits=2, signs=8, factors=1))
GRID_FORMATS = IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S

FORMATS = {format.name: format for format in list(globals().values()) if isinstance(format, Format)}
