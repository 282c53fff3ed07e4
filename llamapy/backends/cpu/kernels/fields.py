"""Reading a block's fields. Each function gives a (1, lanes) vector: a lane for each row from `row` on."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from ....quant.formats import BLOCK, Format
from ..abi import Bytes
from .language import as_halves, as_words, inline
from .simd import Vector, load, look_up

NIBBLES = 0x0F0F0F0F
FIFTH_BITS = 0x10101010


class Unpacker(NamedTuple):
    """A quantised format. Each function takes (block, index, row, lanes)."""

    codes: Callable[..., Vector]  # of the four columns from 4 * index on, a byte each
    scale: Callable[..., Vector]  # of the run with that index
    minimum: Callable[..., Vector]  # likewise; only for formats without a zero point
    in_pairs: bool = False  # `codes` is for even indices, and also gives the next four columns


def code_reader(unpacker: Unpacker) -> Callable[..., tuple[Vector, Vector]]:
    """To be called for one index after the other. It gives the codes, and what to pass as `held` next."""
    codes, in_pairs = unpacker.codes, unpacker.in_pairs

    @inline
    def read(block: Bytes, i: int, row: int, lanes: int, held: Vector) -> tuple[Vector, Vector]:
        if not in_pairs:
            return codes(block, i, row, lanes), held
        return (held, held) if i % 2 else codes(block, i, row, lanes)

    return read


def offsets(format: Format, *names: str) -> list[int]:
    """Where those fields start in a block, if it has them."""
    found = defaultdict(int, {name: field[1] for name, field in (format.block.fields or {}).items()})
    return [found[name] for name in names]


def half_reader(format: Format, name: str) -> Callable[..., Vector]:
    """For the block's own scale or minimum, which all its runs share."""
    [start] = offsets(format, name)

    @inline
    def read(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        return halves(block + start, 0, row, lanes)

    return read


def level_codes(format: Format) -> Callable[..., Vector]:
    """From bytes that number the format's levels, to codes."""
    return look_up([level + format.zero_point for level in format.levels])


@inline
def words(field: Bytes, index: int, row: int, lanes: int) -> Vector:
    return load(as_words(field) + index * BLOCK + row, lanes)


@inline
def halves(field: Bytes, index: int, row: int, lanes: int) -> Vector:
    return load(as_halves(field) + index * BLOCK + row, lanes)


@inline
def from_bit(field: Bytes, bit: int, row: int, lanes: int) -> Vector:
    """The word that has that bit of the field, shifted so that it comes lowest."""
    return words(field, bit // 32, row, lanes) >> (bit % 32)
