"""Each operation against NumPy, on each instruction set."""

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import normal, random_matrix, rounded_to_int8

from llamapy import Error
from llamapy.backends.cpu.backend import CpuBackend
from llamapy.backends.cpu.target import current_target
from llamapy.backends.kv_memory import SplitKVMemory
from llamapy.convert.dtypes import encode, matrix_of
from llamapy.formats.targets import DTYPES
from llamapy.graph.recording import Graph
from llamapy.kv_cache.pages import Batch, CacheLayer, KVCache, Sequence
from llamapy.quant.formats import FORMATS, Matrix, padded, tile, untile


def compute(*arguments, **options):
    return build(*arguments, **options).run()


def build(define, *inputs, cache=None, threads=2):
    """A back end for `define(graph, batch, *tensors)` on arrays."""
    cache, count = KVCache([cache or CacheLayer(0, 1, 2, "f32")]), len(inputs[0])
    sequence = Sequence(list(range(count)))
    graph, batch = Graph(), Batch.of(sequence)
    cache.reserve(sequence, count)
    result = define(graph, batch, *(graph.input(np.ascontiguousarray(x, np.float32)) for x in inputs))
    return CpuBackend.for_graph(graph, result, batch, cache, threads)


def in_bf16(x):
    """Rounded, if this CPU multiplies in it."""
    return x.astype(bfloat16).astype(np.float32) if current_target().multiplies_bf16 else x


@pytest.mark.parametrize("name", FORMATS)
def test_matmul_and_embed_at_any_shape(instruction_set, name):
    format = FORMATS[name]
    for tokens, rows, columns in [(1, 1, 1), (3, 33, 172), (13, 172, 31), (30, 64, 96), (101, 70, 2100)]:
        columns = columns if name in DTYPES else padded(columns, format.columns)
        x, (weight, values) = normal(tokens, columns), random_matrix(format, rows, columns)
        rounded = rounded_to_int8(x) if format.quantized else in_bf16(x) if name == "bf16" else x
        expected = rounded @ values.T.astype(np.float64)
        result = compute(lambda g, _, x, weight=weight: g.matmul(x, weight), x)
        np.testing.assert_allclose(result, expected, atol=1e-5 * columns**0.5)
        for few in 1, 7:  # these take other paths through the kernel, which must give the same bits
            part = compute(lambda g, _, x, w=weight: g.matmul(x, w), x[:few])
            np.testing.assert_array_equal(part, result[:few])
        embedded = compute(lambda g, batch, _, weight=weight: g.embed(weight, batch), normal(rows, 1))
        np.testing.assert_array_equal(embedded, values)


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.quantized])
def test_extreme_codes_do_not_saturate(instruction_set, name):
    format = FORMATS[name]
    stored = np.repeat(np.uint8([0, 0x7F, 0x80, 0xFF]), 8 * format.row_bytes(256)).reshape(32, -1)
    for field in {"scale", "minimum"} & set(format.row.names):
        stored.view(format.row)[field] = np.float16(1).view(np.uint16)
    weight = Matrix(format, (32, 256), tile(format, stored))
    x = np.outer(np.resize([127, -127], 29), np.ones(256))  # enough tokens for each register tile
    result = compute(lambda g, _, x: g.matmul(x, weight), x)
    np.testing.assert_allclose(result, x @ format.decode(stored).T, rtol=1e-6)


def test_every_half_is_read_exactly(instruction_set):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(32, -1)
    table = Matrix(FORMATS["f16"], halves.shape, tile(FORMATS["f16"], halves.view(np.uint8)))
    result = compute(lambda g, batch, _: g.embed(table, batch), normal(32, 1))
    np.testing.assert_array_equal(result, halves.astype(np.float32))


def test_cached_values_round_to_the_nearest_half(instruction_set):
    """A lone token attends only to itself, so the result is its cached value."""
    halves = np.arange(1, 0x7BFF, 7, dtype=np.uint16)
    ties = (halves.view(np.float16).astype(np.float32) + (halves + 1).view(np.float16)) / 2
    v = np.concatenate([ties, -ties, ties * np.float32(1.0001), [0, 1e-9, 65504, -65504]], dtype=np.float32)
    v = np.pad(v, (0, -len(v) % 64))[None]
    cache = CacheLayer(0, v.size // 64, 64, "f16")
    result = compute(
        lambda g, batch, zero, v: g.attention(zero, zero, v, cache, batch), 0 * v, v, cache=cache
    )
    np.testing.assert_array_equal(result, v.astype(np.float16))


@pytest.mark.parametrize(("dtype", "allows_bf16"), [("f32", False), ("f16", False), ("f16", True)])
def test_what_the_cache_cannot_hold_shows_from_its_token_on(instruction_set, dtype, allows_bf16):
    layer, all_ones = CacheLayer(0, 1, 12, dtype, None, allows_bf16), np.uint32(2**32 - 1).view(np.float32)
    for bad in np.nan, all_ones, np.inf, -np.inf, *[1e5, -1e5] * (dtype == "f16"):
        for which in 1, 2:
            qkv = [normal(9, 12, seed=seed) for seed in range(3)]
            qkv[which][5, 7] = bad
            result = compute(lambda g, batch, *qkv: g.attention(*qkv, layer, batch), *qkv, cache=layer)
            assert np.isnan(result).tolist() == [[row >= 5] * 12 for row in range(9)]


@pytest.mark.parametrize(("dtype", "allows_bf16"), [("f32", False), ("f16", False), ("f16", True)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window"),
    [
        (1, 1, 2, None),
        (6, 2, 12, None),
        (2, 2, 64, None),
        (11, 1, 80, None),
        (6, 2, 12, 1),
        (3, 1, 32, 37),
        (2, 2, 64, 257),
    ],
)
def test_attention(instruction_set, dtype, allows_bf16, heads, kv_heads, size, window):
    tokens, cache = 530, CacheLayer(0, kv_heads, size, dtype, window, allows_bf16)
    q = 4 * normal(tokens, heads * size)
    k, v = (normal(tokens, kv_heads * size, seed=seed).astype(np.float16) for seed in (1, 2))
    result = compute(lambda g, batch, *qkv: g.attention(*qkv, cache, batch), q, k, v, cache=cache)

    q, tolerance = q * np.float32(size**-0.5), 3e-5
    if allows_bf16 and current_target().multiplies_bf16:
        q, k, v = (in_bf16(x) for x in (q, k, v))
        tolerance = 2**-8 * np.abs(v).max()  # the softmax's weights are rounded too
    q, k, v = (x.astype(float).reshape(tokens, -1, size).swapaxes(0, 1) for x in (q, k, v))
    k, v = (x.repeat(heads // kv_heads, axis=0) for x in (k, v))
    weights = np.tril(np.exp(q @ k.swapaxes(1, 2)))
    weights = np.triu(weights, 1 - (window or tokens))
    expected = weights / weights.sum(axis=2, keepdims=True) @ v
    np.testing.assert_allclose(result, expected.swapaxes(0, 1).reshape(tokens, -1), atol=tolerance)


@pytest.mark.parametrize("size", [2, 12, 64])
def test_cached_numbers_leave_and_enter_the_pages_unchanged(instruction_set, size):
    """As sessions move them: in f16, whatever the pages hold."""
    layer, tokens = CacheLayer(0, 2, size, "f16", allows_bf16=True), 45
    k, v = (normal(tokens, 2 * size, seed=i) * np.logspace(-9, 4, tokens, dtype="f")[:, None] for i in (1, 2))
    backend = build(lambda g, batch, k, v: g.attention(k, k, v, layer, batch), k, v, cache=layer)
    backend.run()
    memory = SplitKVMemory(backend.pages._cache, [backend.pages])
    slots = memory.read([0, 1], 0, tokens)
    given = np.stack([k, v], axis=1).reshape(slots.shape)
    np.testing.assert_allclose(slots, given, rtol=2**-8, atol=2**-17)

    pages = [page.copy() for page in backend.pages._pages]
    memory.write([0, 1], 0, np.zeros_like(slots))
    for start, stop in (0, 7), (7, 33), (33, tokens):
        memory.write([0, 1], start, slots[start:stop])
    assert [page.tobytes() for page in backend.pages._pages] == [page.tobytes() for page in pages]


def test_rmsnorm(instruction_set):
    x, weight = normal(9, 172), normal(172)
    x[3] = 0
    expected = x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 1e-5) * weight
    np.testing.assert_allclose(compute(lambda g, _, x: g.rmsnorm(x, weight, 1e-5), x), expected, rtol=1e-6)


@pytest.mark.parametrize("size", [12, 32, 80])
def test_rmsnorm_of_each_head(instruction_set, size):
    heads, weight = normal(9, 3, size), normal(size)
    expected = heads / np.sqrt((heads**2).mean(axis=2, keepdims=True) + 1e-5) * weight
    result = compute(lambda g, _, x: g.rmsnorm(x, weight, 1e-5), heads.reshape(9, -1))
    np.testing.assert_allclose(result, expected.reshape(9, -1), rtol=1e-6)


def test_a_bias_and_a_residual_are_both_added():
    x, weight, bias = normal(13, 40), normal(40, 40), normal(40)
    result = compute(lambda g, _, x: g.add(x, g.matmul(x, matrix_of(weight), bias)), x)
    np.testing.assert_allclose(result, x + x @ weight.T + bias, atol=1e-4)


def test_swiglu_over_the_whole_range(instruction_set):
    gate = np.concatenate([np.linspace(-110, 110, 4000), [-1e30, 1e30]], dtype=np.float32)[None]
    expected = gate * np.exp(-np.logaddexp(0, -gate.astype(float))) * 3
    result = compute(lambda g, _, gate, up: g.swiglu(gate, up), gate, np.full_like(gate, 3))
    np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-7)


def test_a_product_with_two_readers_is_not_fused_away():
    x, weight = normal(5, 40), normal(40, 40)

    def define(g, _, x):
        product = g.matmul(x, matrix_of(weight))
        return g.add(g.add(x, product), product)

    np.testing.assert_allclose(compute(define, x), x + 2 * x @ weight.T, atol=1e-4)


def test_q8_0_rounds_as_gguf_does(instruction_set):
    values = normal(70, 256)
    values[:32] = np.round(values[:32] * 2)  # ties
    values[5] = 0
    expected = gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(encode(values, FORMATS["q8_0"]), expected)


@pytest.mark.parametrize("size", [1e-3, 1, 1e4])
def test_q4_0_errs_less_than_ggufs(instruction_set, size):
    kind, values = gguf.GGMLQuantizationType.Q4_0, normal(70, 256) * np.float32(size)
    values[5] = 0
    ours, theirs = (
        gguf.dequantize(rows, kind) for rows in (encode(values, FORMATS["q4_0"]), gguf.quantize(values, kind))
    )
    assert np.square(ours - values).mean() < 0.95 * np.square(theirs - values).mean()
    assert not ours[5].any()
    # What the format holds exactly stays as it is.
    np.testing.assert_array_equal(gguf.dequantize(encode(theirs, FORMATS["q4_0"]), kind), theirs)


def test_q4_0_is_the_same_bytes_on_every_cpu(instruction_set, monkeypatch):
    here = encode(normal(500, 256), FORMATS["q4_0"])
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "")
    np.testing.assert_array_equal(here, encode(normal(500, 256), FORMATS["q4_0"]))


@pytest.mark.parametrize("name", FORMATS)
def test_untile_is_the_inverse_of_tile(name):
    format = FORMATS[name]
    stored = np.random.default_rng(0).integers(256, size=(64, 3 * format.row.itemsize), dtype=np.uint8)
    np.testing.assert_array_equal(
        untile(format, tile(format, stored).view(format.block).reshape(2, 3)), stored
    )


@pytest.mark.parametrize(("name", "value"), [("q8_0", np.nan), ("q4_0", np.inf), ("q8_0", 1e9), ("f16", 1e5)])
def test_weights_that_a_format_cannot_hold_are_refused(name, value):
    with pytest.raises(Error, match="too large"):
        matrix_of(np.full((2, 2), value), FORMATS[name])
