"""The innermost step of a matrix product: 32 columns of a tile, times those of a few tokens.

That is one block, or one `part` of the K formats' wider blocks. A `run` is the columns under one scale,
which are a whole part or half of one.
"""

from collections.abc import Callable

from ....quant.formats import BF16, BLOCK, Format
from ..abi import ACTIVATION_SCALE, ACTIVATION_TERMS, Bytes, Floats
from .fields import code_reader, words
from .language import as_words, inline
from .simd import (
    DOT_ADDS_PAIRS_FIRST,
    DOT_TAKES_FULL_BYTES,
    MULTIPLIES_BF16,
    Vector,
    add_pairs,
    dot_bf16,
    dot_pairs,
    dot_signed,
    dot_unsigned,
    fetch_ahead,
    float_bits,
    fma,
    fma_in_place,
    from_bits,
    load,
    store,
    to_float,
    zeros,
)
from .unpack import FLOATS, unpacker

SCALES_AHEAD = 3  # tokens. With fewer, a pause for `scale_reader` would only leave memory idle


def takes_narrowed(format: Format) -> bool:
    """Whether the activations come as bf16, like the weights."""
    return format is BF16 and MULTIPLIES_BF16


def float_block(format: Format, streams: bool) -> tuple[Callable[..., Vector], Callable[..., None]]:
    """How to multiply by `lanes` rows of a block of floats, from `row` on, and how to read one row."""
    unpack, step_bytes = FLOATS[format.name], format.block.itemsize // (BLOCK // 2)
    narrowed = takes_narrowed(format)

    @inline
    def multiply(
        total: Vector,
        block: Bytes,
        scales: Floats,
        part: int,
        row: int,
        lanes: int,
        x: Floats,
        tokens: int,
        stride: int,
    ) -> Vector:
        for i in range(BLOCK // 2):
            fetch_ahead(block + i * step_bytes, step_bytes * streams, tokens == 1)
            if narrowed:
                pairs = from_bits(words(block, i, row, lanes))
                total = dot_bf16(pairs, load(x + i, 1, tokens, stride), total)
            else:
                even, odd = unpack(block, i, row, lanes)  # (1, lanes)
                total = fma(even, load(x + 2 * i, 1, tokens, stride), total)  # times (tokens, 1)
                total = fma(odd, load(x + 2 * i + 1, 1, tokens, stride), total)
        return total

    @inline
    def decode(out: Floats, block: Bytes, part: int, which_row: int) -> None:
        for i in range(BLOCK // 2):
            even, odd = unpack(block, i, which_row, 1)
            store(out + 2 * i, even)
            store(out + 2 * i + 1, odd)

    return multiply, decode


def has_packed_scales(format: Format) -> bool:
    """Whether each run has a scale of a few bits. A ternary block has only one scale in all."""
    return format.columns == 256 and not format.name.startswith("tq")


def scale_reader(format: Format) -> Callable[..., None]:
    """Writes out a wide block's scales and minimums as (runs, 2, 32) floats, ahead of its products.
    All at once, each one's place among the packed bits is a constant."""
    _, scale, minimum, _ = unpacker(format)
    runs, has_minimum = format.columns // format.run, not format.zero_point

    @inline
    def read_scales(scales: Floats, block: Bytes, row: int, lanes: int) -> None:
        for run in range(runs):
            store(scales + run * 2 * BLOCK + row, scale(block, run, row, lanes))
            if has_minimum:
                store(scales + (run * 2 + 1) * BLOCK + row, minimum(block, run, row, lanes))

    return read_scales


def quantized_block(format: Format, streams: bool) -> tuple[Callable[..., Vector], Callable[..., None]]:
    """The same for codes. The activations are int8 too, so a run's dot product is exact in integers:

    sum(weight * x) = x scale * scale * (sum(code * x code) - zero_point * sum(x code))
                    + x scale * minimum * sum(x code)

    A format has a zero point or minimums, and the activations bring along the term for the one it has.
    """
    _, scale, minimum, _ = unpacking = unpacker(format)
    codes = code_reader(unpacking)
    wide = has_packed_scales(format)
    zero_point, runs, words_per_run = format.zero_point, BLOCK // format.run, format.run // 4
    # Where the CPU cannot multiply whole unsigned bytes, flipping the top bit takes off the zero point.
    signed = format.bits == 8 and not DOT_TAKES_FULL_BYTES
    dot, flip = (dot_signed, 0x80808080) if signed else (dot_unsigned, 0)
    add_to = fma if streams else fma_in_place  # which would slow the loops that also unpack weights
    # How many products' pairs fit 16 bits. Each is two codes times activations of up to 127.
    burst = min(128 >> format.bits, words_per_run) if DOT_ADDS_PAIRS_FIRST else 0
    zero_term_mask = -1 if zero_point and not signed else 0
    # The fetching keeps pace with the columns. A wide block is read out of order, so it must arrive whole.
    part_bytes = format.block.itemsize * BLOCK // format.columns if streams else 0
    step_bytes, lead = part_bytes // 8 // 64 * 64, format.block.itemsize - part_bytes

    @inline
    def multiply(
        total: Vector,
        block: Bytes,
        scales: Floats,
        part: int,
        row: int,
        lanes: int,
        x: Floats,
        tokens: int,
        stride: int,
    ) -> Vector:
        fetching, x_scales = block + lead + part * part_bytes, load(x + ACTIVATION_SCALE, 1, tokens, stride)
        for run in range(runs):
            zero_terms = load(as_words(x) + ACTIVATION_TERMS + run, 1, tokens, stride) & zero_term_mask
            sums = float_bits(zeros(tokens, lanes)) + zero_terms  # (tokens, lanes), int32
            pairs, held = float_bits(zeros(tokens, lanes)), float_bits(zeros(1, lanes))
            for i in range(run * words_per_run, (run + 1) * words_per_run):
                fetch_ahead(fetching + i * step_bytes, step_bytes, tokens == 1)
                four, held = codes(block, part * 8 + i, row, lanes, held)  # (1, lanes)
                x_four = load(as_words(x) + i, 1, tokens, stride)  # (tokens, 1)
                if burst:
                    pairs = dot_pairs(four, x_four, pairs)
                    if i % burst == burst - 1:
                        sums, pairs = add_pairs(pairs, sums), pairs & 0
                else:
                    sums = dot(four ^ flip, x_four, sums)
            which, is_ready = part * runs + run, wide and tokens >= SCALES_AHEAD
            ready = scales + which * 2 * BLOCK + row
            factor = load(ready, lanes) if is_ready else scale(block, which, row, lanes)
            if zero_point:
                total = add_to(to_float(sums), factor * x_scales, total)
            else:
                least = load(ready + BLOCK, lanes) if is_ready else minimum(block, which, row, lanes)
                x_sums = load(x + ACTIVATION_TERMS + run, 1, tokens, stride)
                total = add_to(fma(to_float(sums), factor, least * x_sums), x_scales, total)
        fetch_ahead(fetching + 8 * step_bytes, part_bytes - 8 * step_bytes, tokens == 1)
        return total

    @inline
    def decode(out: Floats, block: Bytes, part: int, which_row: int) -> None:
        held = float_bits(zeros(1, 1))
        for i in range(8):
            four, held = codes(block, part * 8 + i, which_row, 1, held)
            run = part * runs + i // words_per_run
            for byte in range(4):
                code = (four >> (8 * byte)) & 255
                weight = (to_float(code) - zero_point) * scale(block, run, which_row, 1)
                if not zero_point:
                    weight = weight + minimum(block, run, which_row, 1)
                store(out + 4 * i + byte, weight)

    return multiply, decode
