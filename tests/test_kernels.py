"""Each operation against NumPy, on each instruction set."""

import gguf
import numpy as np
import pytest

from llamapy import Error
from llamapy.backends.cpu.backend import CpuBackend
from llamapy.convert import encode
from llamapy.graph import Graph
from llamapy.kv_cache import Batch, CacheLayer, Entry, KVCache
from llamapy.quant import F32, FORMATS, Matrix, tile, untile


def matrix(values, format=F32):
    return Matrix(format, values.shape, encode(values.astype(np.float32), format))


def compute(define, *inputs, cache=None, threads=2):
    """Run `define(graph, batch, *tensors)` on arrays, which go in as embedding tables."""
    cache, count = KVCache([cache or CacheLayer(0, 1, 2, "f32")]), len(inputs[0])
    graph, batch = Graph(), Batch(count, [Entry(i, i, 0, True) for i in range(count)])
    cache.reserve(0, count)
    result = define(graph, batch, *(graph.embed(matrix(x), batch) for x in inputs))
    return CpuBackend(graph, result, batch, cache, threads).run()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def rounded_to_int8(x):
    blocks = np.pad(x, [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)
    scales = np.abs(blocks).max(axis=2, keepdims=True).astype(np.float64) / 127
    return (np.rint(blocks / scales) * scales).reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize("name", FORMATS)
def test_matmul_and_embed_at_any_shape(instruction_set, name):
    format = FORMATS[name]
    for tokens, rows, columns in [(1, 1, 1), (3, 33, 172), (13, 172, 31), (30, 64, 96), (101, 70, 2100)]:
        x, weight = normal(tokens, columns), matrix(normal(rows, columns, seed=1), format)
        expected = (rounded_to_int8(x) if format.quantized else x) @ weight.rows(0, rows).T.astype(np.float64)
        result = compute(lambda g, _, x, weight=weight: g.matmul(x, weight), x)
        np.testing.assert_allclose(result, expected, atol=1e-5 * columns**0.5)
        embedded = compute(lambda g, batch, _, weight=weight: g.embed(weight, batch), normal(rows, 1))
        np.testing.assert_array_equal(embedded, weight.rows(0, rows))


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_extreme_codes_do_not_saturate(instruction_set, name):
    format = FORMATS[name]
    codes = np.repeat(np.array([0, 2**format.bits - 1], np.uint8), 16 * 64).reshape(32, 64)
    weight = Matrix(format, (32, 64), tile(format, codes, np.ones((32, 2))).view(np.uint8).ravel())
    x = np.outer([127, -127, 127, -127, 127], np.ones(64))
    expected = x @ (codes - float(format.zero_point)).T
    np.testing.assert_allclose(compute(lambda g, _, x: g.matmul(x, weight), x), expected, rtol=1e-6)


def test_every_half_is_read_exactly(instruction_set):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(32, -1)
    table = Matrix(FORMATS["f16"], halves.shape, tile(FORMATS["f16"], halves).view(np.uint8).ravel())
    result = compute(lambda g, batch, _: g.embed(table, batch), normal(32, 1))
    np.testing.assert_array_equal(result, halves.astype(np.float32))


def test_cached_values_round_to_the_nearest_half(instruction_set):
    """A lone token attends only to itself, so the result is its cached value."""
    halves = np.arange(1, 0x7BFF, 7, dtype=np.uint16)
    ties = (halves.view(np.float16).astype(np.float32) + (halves + 1).view(np.float16)) / 2
    v = np.concatenate([ties, -ties, ties * np.float32(1.0001), [0, 1e-9, 1e9, -1e9]], dtype=np.float32)
    v = np.pad(v, (0, -len(v) % 64))[None]
    cache = CacheLayer(0, v.size // 64, 64, "f16")
    result = compute(
        lambda g, batch, zero, v: g.attention(zero, zero, v, cache, batch), 0 * v, v, cache=cache
    )
    np.testing.assert_array_equal(result, v.clip(-65504, 65504).astype(np.float16))


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(1, 1, 2), (6, 2, 12), (2, 2, 64), (11, 1, 80)])
def test_attention(instruction_set, dtype, heads, kv_heads, size):
    tokens, cache = 530, CacheLayer(0, kv_heads, size, dtype)
    q = 4 * normal(tokens, heads * size)
    k, v = (normal(tokens, kv_heads * size, seed=seed).astype(np.float16) for seed in (1, 2))
    result = compute(lambda g, batch, *qkv: g.attention(*qkv, cache, batch), q, k, v, cache=cache)

    q, k, v = (x.astype(float).reshape(tokens, -1, size).swapaxes(0, 1) for x in (q, k, v))
    k, v = (x.repeat(heads // kv_heads, axis=0) for x in (k, v))
    weights = np.tril(np.exp(q @ k.swapaxes(1, 2) / size**0.5))
    expected = weights / weights.sum(axis=2, keepdims=True) @ v
    np.testing.assert_allclose(result, expected.swapaxes(0, 1).reshape(tokens, -1), atol=3e-5)


def test_rmsnorm(instruction_set):
    x, weight = normal(9, 172), normal(172)
    x[3] = 0
    expected = x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 1e-5) * weight
    np.testing.assert_allclose(compute(lambda g, _, x: g.rmsnorm(x, weight, 1e-5), x), expected, rtol=1e-6)


def test_swiglu_over_the_whole_range(instruction_set):
    gate = np.concatenate([np.linspace(-110, 110, 4000), [-1e30, 1e30]], dtype=np.float32)[None]
    expected = gate * np.exp(-np.logaddexp(0, -gate.astype(float))) * 3
    result = compute(lambda g, _, gate, up: g.swiglu(gate, up), gate, np.full_like(gate, 3))
    np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-7)


def test_a_product_with_two_readers_is_not_fused_away():
    x, weight = normal(5, 40), normal(40, 40)

    def define(g, _, x):
        product = g.matmul(x, matrix(weight))
        return g.add(g.add(x, product), product)

    np.testing.assert_allclose(compute(define, x), x + 2 * x @ weight.T, atol=1e-4)


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_quantisers_agree_with_gguf(instruction_set, name):
    kind, values = gguf.GGMLQuantizationType[name.upper()], normal(70, 256)
    values[:32] = np.round(values[:32] * 2)  # ties
    values[5] = 0
    expected = gguf.dequantize(gguf.quantize(values, kind), kind)
    np.testing.assert_array_equal(matrix(values, FORMATS[name]).rows(0, 70), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_untile_is_the_inverse_of_tile(name):
    format = FORMATS[name]
    stored = np.random.default_rng(0).bytes(6 * format.block.itemsize)
    assert (
        tile(format, *untile(format, np.frombuffer(stored, format.block).reshape(2, 3))).tobytes() == stored
    )


@pytest.mark.parametrize(("name", "value"), [("q8_0", np.nan), ("q4_0", np.inf), ("q8_0", 1e9), ("f16", 1e5)])
def test_weights_that_a_format_cannot_hold_are_refused(name, value):
    with pytest.raises(Error, match="too large"):
        matrix(np.full((2, 2), value), FORMATS[name])
