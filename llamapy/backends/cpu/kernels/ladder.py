"""The lower rungs of `llamapy ladder`: out = x @ weight.T, for int4 weights and int8 activations.

The top rung is `matmul.py`. Like it, a rung gets a job of 32 weight rows and some tokens, so threads take no
code of their own: a larger team is handed the same jobs.
"""

from numba import float32, int32

from ....quant.formats import BLOCK, Q4_0
from ..abi import ACTIVATION_SCALE, ACTIVATION_TERMS, Job, PlainInt4, PlainInt8, Rows, Tiles, activation_words
from .fields import NIBBLES, halves, words
from .language import as_words, inline, row
from .simd import dot_unsigned, float_bits, fma, load, store, to_float, zeros

HALF = BLOCK // 2  # a block's bytes: byte i has column i in its low four bits, and column i + 16 above
BLOCK_BYTES, X_WORDS = Q4_0.block.itemsize, activation_words(BLOCK)


def naive(job: Job, out: Rows, x: PlainInt8, weight: PlainInt4, blocks: int) -> None:
    """One output at a time. A block's products are summed as integers, and scaled once."""
    for token in range(job.first, job.last):
        for r in range(job.part * BLOCK, (job.part + 1) * BLOCK):
            total = float32(0)
            for block in range(blocks):
                w_block, x_block, dot = r * blocks + block, token * blocks + block, 0
                for i in range(HALF):
                    low, high = x.codes[x_block * BLOCK + i], x.codes[x_block * BLOCK + HALF + i]
                    dot += two_products(weight.codes[w_block * HALF + i], low, high)
                total += float32(dot) * weight.scales[w_block] * x.scales[x_block]
            row(out, token)[r] = total


@inline
def two_products(byte: int, low: int, high: int) -> int:
    return (int32(byte & 15) - 8) * low + (int32(byte >> 4) - 8) * high


def unrolled(job: Job, out: Rows, x: PlainInt8, weight: PlainInt4, blocks: int) -> None:
    """Four outputs at a time. They share the loads of x, and the loop's counting and branching."""
    for token in range(job.first, job.last):
        for r in range(job.part * BLOCK, (job.part + 1) * BLOCK, 4):
            total_a = total_b = total_c = total_d = float32(0)
            for block in range(blocks):
                w_block, x_block = r * blocks + block, token * blocks + block
                codes, scales, a, b, c, d = weight.codes + w_block * HALF, weight.scales + w_block, 0, 0, 0, 0
                for i in range(HALF):
                    low, high = x.codes[x_block * BLOCK + i], x.codes[x_block * BLOCK + HALF + i]
                    a += two_products(codes[i], low, high)
                    b += two_products(codes[i + blocks * HALF], low, high)
                    c += two_products(codes[i + 2 * blocks * HALF], low, high)
                    d += two_products(codes[i + 3 * blocks * HALF], low, high)
                total_a += float32(a) * scales[0] * x.scales[x_block]
                total_b += float32(b) * scales[blocks] * x.scales[x_block]
                total_c += float32(c) * scales[2 * blocks] * x.scales[x_block]
                total_d += float32(d) * scales[3 * blocks] * x.scales[x_block]
            results = row(out, token) + r
            results[0], results[1], results[2], results[3] = total_a, total_b, total_c, total_d


def simd(job: Job, out: Rows, x: Rows, weight: Tiles) -> None:
    """All 32 outputs at a time, one in each lane. That takes the weights in the order of `quant/tiles.py`."""
    for token in range(job.first, job.last):
        total = zeros(1, BLOCK)
        for index in range(weight.blocks):
            block = weight.data + (job.part * weight.blocks + index) * BLOCK_BYTES
            x_block = row(x, token) + index * X_WORDS
            # The codes stay unsigned. Their zero point's share, -8 * sum(x), comes with the activations.
            dots = float_bits(zeros(1, BLOCK)) + load(as_words(x_block) + ACTIVATION_TERMS, 1)
            for i in range(4):
                packed = words(block, i, 0, BLOCK)  # four bytes of each row
                dots = dot_unsigned(packed & NIBBLES, load(as_words(x_block) + i, 1), dots)
                dots = dot_unsigned((packed >> 4) & NIBBLES, load(as_words(x_block) + 4 + i, 1), dots)
            scales = halves(block + BLOCK * HALF, 0, 0, BLOCK) * load(x_block + ACTIVATION_SCALE, 1)
            total = fma(to_float(dots), scales, total)
        store(row(out, token) + job.part * BLOCK, total)
