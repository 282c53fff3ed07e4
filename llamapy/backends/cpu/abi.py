"""What Python and the kernels agree on.

A kernel's arguments travel as 64-bit words: an address, an integer or a float each, with the tuples
below flattened. The annotations tell the compiler how to read them back.
"""

import struct
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import numpy as np

from ...quant.formats import BLOCK, padded

# Pointers. As in C, `p + n` is n elements further, and `p[n]` is that element.
Floats = Annotated[Any, "float32"]
Halves = Annotated[Any, "uint16"]
Bytes = Annotated[Any, "uint8"]
SignedBytes = Annotated[Any, "int8"]
Words = Annotated[Any, "int32"]
Ints = Annotated[Any, "int64"]

ACTIVATION_SCALE, ACTIVATION_TERMS = 8, 9  # see `activation_words`
SCALES_SCRATCH = 16 * 2 * BLOCK  # floats, for a wide block's scales and minimums
SPAN = 16  # the most tokens of one sequence that one attention job takes
SEGMENT = 256  # attention takes the context in segments of this many slots
MAX_QUERIES = 8  # in a register tile of attention, on any CPU
MAX_HALF = 65504.0
MAX_CACHED = {"f32": 3.4e38, "f16": MAX_HALF, "bf16": 65280.0, "q8_0": MAX_HALF}  # sessions save f16
DIGITS = 256  # the base of the sampler's radix sort
COUNTER_STRIDE = 16  # words between counters, so that no two share a cache line


def activation_words(run: int) -> int:
    """32 quantised activations take eight words of codes, their scale, and a term for each run of weights."""
    return ACTIVATION_TERMS + BLOCK // run


class Rows(NamedTuple):
    """A (tokens, width) tensor. Each row is padded with zeros up to `stride`, a multiple of 32."""

    data: Floats
    width: int
    stride: int


class Tiles(NamedTuple):
    """A weight matrix in tile order."""

    data: Bytes
    blocks: int  # in each tile


class ExpertProducts(NamedTuple):
    """One matrix of every expert."""

    arguments: Ints  # (experts, argument_words): those of `matmul`, for each expert
    argument_words: int
    experts: int
    tiles: int  # of each
    jobs: int


class Levels(NamedTuple):
    """What a format's weights can be, for `round_runs`."""

    run: int
    zero_point: int
    is_iq4: int  # if not, every whole number in the range is a level
    lowest: float
    highest: float
    lowest_factor: float
    highest_factor: float  # 0 if each run's scale is a half of its own


class Trials(NamedTuple):
    pairs: Floats  # (length, 2), from `quant/scales.py`
    length: int
    emphasis: float  # added to the cost of the run's largest weight, and less to the others'


class Feedback(NamedTuple):
    """A run's columns are rounded in `order`. The j-th aims at its weight, plus shares[j, i] times the error
    of each i-th before it. Missing that aim costs costs[j] times the square."""

    order: Ints  # (run,)
    costs: Floats  # (run,)
    shares: Floats  # (run, run)
    is_used: int  # 0 if all shares are


class PlainInt4(NamedTuple):
    """Weights row by row, for the ladder's scalar rungs."""

    codes: Bytes  # (rows, blocks, 16)
    scales: Floats  # (rows, blocks)


class PlainInt8(NamedTuple):
    """Their activations."""

    codes: SignedBytes  # (tokens, blocks, 32)
    scales: Floats  # (tokens, blocks)


def matmul_scratch(columns: int) -> int:
    """Floats that a thread needs in `matmul`: an unpacked tile has up to 12 words for 32 weights."""
    return SCALES_SCRATCH + 12 * padded(columns)


class Step(NamedTuple):
    """The batch."""

    tokens: Ints  # (tokens,)
    positions: Ints  # (tokens,): for RoPE
    slots: Ints  # (tokens,): each one's place in its sequence's pages
    wanted: Ints  # (wanted,): the rows that want logits
    spans: Ints  # (spans + 1, 3): a `Span` each. The last is there twice, so that kernels may look ahead
    pieces: Ints  # (1,): in how many pieces a token's attention is computed


class Span(NamedTuple):
    """Rows `first` to `last` of the batch, which belong to one sequence."""

    first: int
    last: int
    pages: Ints  # the addresses of that sequence's KV pages


class Heads(NamedTuple):
    """One layer's attention. Offsets into a page count bytes."""

    kv_heads: int
    group: int  # query heads for each of those
    size: int
    padded_size: int
    scale: float  # of the scores
    window: int  # how many slots a token sees, its own included
    offset: int  # of this layer
    stride: int  # from a KV head to the next
    to_values: int  # from a KV head's keys


def attention_scratch(heads: Heads) -> int:
    """Floats that a thread needs in `attend`."""
    per_query = SEGMENT + 2 * heads.padded_size + BLOCK
    return MAX_QUERIES * per_query + BLOCK + SPAN * heads.group * heads.padded_size


def sampling_scratch(stride: int) -> int:
    """Floats that a thread needs in `sample`."""
    return 3 * stride + BLOCK + 2 * (DIGITS + 1) + stride // BLOCK


class Job(NamedTuple):
    """What one thread does at a time: one part of an instruction's work, for rows `first` to `last`."""

    first: int
    last: int
    part: int
    scratch: Floats  # memory of the thread's own


class Instruction(NamedTuple):
    """One kernel over all its jobs. The counts that depend on the batch are behind pointers."""

    kernel: int  # its address
    arguments: Ints
    rows: Ints
    rows_per_job: int
    parts: Ints
    waits: int  # 1 if all earlier instructions must finish first
    next_tiles: int  # the address of the weights that the next matmul reads
    next_tile_count: int
    next_tile_bytes: int


class Team(NamedTuple):
    threads: int
    instructions: Ints  # (instructions, fields of Instruction)
    program: Ints  # (2,): the first of those that this step runs, and the end
    scratch: Floats  # (threads, scratch_stride)
    scratch_stride: int
    give_way: int  # address of the system's call that lets another thread run
    step: Ints  # counts up, and is odd while a step is open. Below 0, the team is dismissed
    helpers: Ints  # threads inside the step, besides the leader
    done: Ints  # jobs finished in this step
    next_job: Ints  # (threads, COUNTER_STRIDE): the first unclaimed job of each thread's share


def words(arguments: Iterable[Any]) -> bytes:
    """Pack arguments for a kernel. The caller keeps the arrays among them alive."""
    packed = []
    for argument in arguments:
        if isinstance(argument, tuple):
            packed.append(words(argument))
        elif isinstance(argument, np.ndarray):
            packed.append(struct.pack("q", argument.ctypes.data))
        else:
            packed.append(struct.pack("d" if isinstance(argument, float) else "q", argument))
    return b"".join(packed)
