"""Each kernel against its NumPy definition, on each instruction set."""

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import normal, random_matrix, set_scales

from llamapy import Error
from llamapy.backends import reference
from llamapy.backends.cpu.backend import Cpu
from llamapy.backends.cpu.target import current_target
from llamapy.backends.executor import Executor
from llamapy.backends.numpy_backend import Numpy
from llamapy.backends.splitting import Placement
from llamapy.convert.dtypes import encode, matrix_of
from llamapy.graph import Graph
from llamapy.graph.nodes import PerStep
from llamapy.kv_cache import CacheLayer, Sequence
from llamapy.kv_cache.cache import lone_batch
from llamapy.quant.formats import FORMATS, padded, padded_floats
from llamapy.quant.reference import cache_codes, cache_values, rounded_to_int8, rounded_to_q4_0
from llamapy.quant.tiles import Matrix, tile, untile


def compute(*arguments, **options):
    return build(*arguments, **options).run()


def build(define, *inputs, cache=None, host=None):
    """An executor for `define(graph, *tensors)` on arrays."""
    graph = Graph()
    define(graph, *(graph.input(np.ascontiguousarray(x, np.float32)) for x in inputs))
    step = lone_batch(list(range(len(inputs[0]))), cache and [cache])
    return Executor(graph.nodes, *step, Placement(host or Cpu(2)))


def assert_as_defined(define, *inputs, **tolerances):
    np.testing.assert_allclose(compute(define, *inputs), compute(define, *inputs, host=Numpy()), **tolerances)


def in_bf16(x):
    """Rounded, if this CPU multiplies in it."""
    return x.astype(bfloat16).astype(np.float32) if current_target().multiplies_bf16 else x


def format_to_test(name):
    if FORMATS[name].quantized and current_target().multiplies_bf16:
        pytest.skip("integer products are the same without bf16, and each format takes seconds to compile")
    return FORMATS[name]


@pytest.mark.parametrize("name", FORMATS)
def test_matmul_and_embed_at_any_shape(instruction_set, name):
    format = format_to_test(name)
    for tokens, rows, columns in [(1, 1, 1), (3, 33, 172), (13, 172, 31), (30, 64, 96), (101, 70, 2100)]:
        columns = (
            columns if name in ("f32", "f16", "bf16", "q8_0", "q4_0") else padded(columns, format.columns)
        )
        x, (weight, values) = normal(tokens, columns), random_matrix(format, rows, columns)
        rounded = rounded_to_int8(x) if format.quantized else in_bf16(x) if name == "bf16" else x
        expected = reference.matmul(rounded, values.astype(np.float64))
        result = compute(lambda g, x, weight=weight: g.matmul(x, weight), x)
        np.testing.assert_allclose(result, expected, atol=1e-5 * columns**0.5)
        for few in *range(1, 8), 13:  # each takes another path, which must give the same bits
            part = compute(lambda g, x, w=weight: g.matmul(x, w), x[:few])
            np.testing.assert_array_equal(part, result[:few])
        embedded = compute(lambda g, _, weight=weight: g.embed(weight, PerStep.tokens), normal(rows, 1))
        np.testing.assert_array_equal(embedded, values)


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.quantized])
def test_extreme_codes_do_not_saturate(instruction_set, name):
    format = format_to_test(name)
    # A row for each value of a byte.
    stored = np.repeat(np.arange(256, dtype=np.uint8), format.row_bytes(256)).reshape(256, -1)
    set_scales(stored, format, lambda shape: 1)
    if name == "mxfp4":
        stored.view(format.row)["exponent"] = 128
    weight = Matrix(format, (256, 256), tile(format, stored))
    x = np.outer(np.resize([127, -127], 29), np.ones(256))  # enough tokens for each register tile
    result = compute(lambda g, x: g.matmul(x, weight), x)
    values = weight.values().astype(float)
    assert (abs(result - reference.matmul(x, values)) <= 1e-6 * reference.matmul(abs(x), abs(values))).all()


def test_every_half_is_read_exactly(instruction_set):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(32, -1)
    table = Matrix(FORMATS["f16"], halves.shape, tile(FORMATS["f16"], halves.view(np.uint8)))
    result = compute(lambda g, _: g.embed(table, PerStep.tokens), normal(32, 1))
    np.testing.assert_array_equal(result, halves.astype(np.float32))


def test_cached_values_round_to_the_nearest_half(instruction_set):
    """A lone token attends only to itself, so the result is its cached value."""
    halves = np.arange(1, 0x7BFF, 7, dtype=np.uint16)
    ties = (halves.view(np.float16).astype(np.float32) + (halves + 1).view(np.float16)) / 2
    v = np.concatenate([ties, -ties, ties * np.float32(1.0001), [0, 1e-9, 65504, -65504]], dtype=np.float32)
    v = np.pad(v, (0, -len(v) % 64))[None]
    cache = CacheLayer(0, v.size // 64, 64, "f16")
    result = compute(lambda g, zero, v: g.attention(zero, zero, v, cache), 0 * v, v, cache=cache)
    np.testing.assert_array_equal(result, v.astype(np.float16))


def cache_layer(precision, kv_heads, size, window=None):
    dtype = "f32" if precision == "f32" else "f16"
    return CacheLayer(0, kv_heads, size, dtype, window, precision == "bf16", precision == "q8_0")


@pytest.mark.parametrize("precision", ["f32", "f16", "bf16", "q8_0"])
def test_what_the_cache_cannot_hold_shows_from_its_token_on(instruction_set, precision):
    layer, all_ones = cache_layer(precision, 1, 12), np.uint32(2**32 - 1).view(np.float32)
    for bad in np.nan, all_ones, np.inf, -np.inf, *[1e5, -1e5] * (precision != "f32"):
        for which in 1, 2:
            qkv = [normal(9, 12, seed=seed) for seed in range(3)]
            qkv[which][5, 7] = bad
            result = compute(lambda g, *qkv: g.attention(*qkv, layer), *qkv, cache=layer)
            assert np.isnan(result).tolist() == [[row >= 5] * 12 for row in range(9)]


@pytest.mark.parametrize("precision", ["f32", "f16", "bf16", "q8_0"])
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
def test_attention(instruction_set, precision, heads, kv_heads, size, window):
    tokens, cache = 530, cache_layer(precision, kv_heads, size, window)
    q = 4 * normal(tokens, heads * size)
    k, v = (normal(tokens, kv_heads * size, seed=seed).astype(np.float16) for seed in (1, 2))
    result = compute(lambda g, *qkv: g.attention(*qkv, cache), q, k, v, cache=cache)

    tolerance = 3e-5
    if precision == "q8_0":
        q = rounded_to_int8(q.reshape(-1, size)).reshape(q.shape)
        k, v = (
            cache_values(*cache_codes(padded_floats(x.reshape(-1, size)).reshape(-1, run))).reshape(
                tokens, kv_heads, -1
            )[..., :size]
            for x, run in ((k, 32), (v, padded(size)))
        )
        tolerance = 2**-6 * np.abs(v).max()  # each page's softmax weights are rounded to seven or eight bits
    elif precision == "bf16" and current_target().multiplies_bf16:
        q, k, v = in_bf16(q * np.float32(size**-0.5)).astype(float) * size**0.5, in_bf16(k), in_bf16(v)
        tolerance = 2**-8 * np.abs(v).max()  # the softmax's weights are rounded too
    empty = reference.KeysAndValues.empty(kv_heads, size, window)
    expected = reference.attention(*(x.astype(float) for x in (q, k, v)), empty)
    np.testing.assert_allclose(result, expected, atol=tolerance)


@pytest.mark.parametrize("precision", ["bf16", "q8_0"])
@pytest.mark.parametrize("size", [2, 12, 64])
def test_cached_numbers_leave_and_enter_the_pages_unchanged(instruction_set, precision, size):
    """As sessions move them: in f16, whatever the pages hold."""
    layer, tokens = cache_layer(precision, 2, size), 45
    k, v = (normal(tokens, 2 * size, seed=i) * np.logspace(-9, 4, tokens, dtype="f")[:, None] for i in (1, 2))
    backend = build(lambda g, k, v: g.attention(k, k, v, layer), k, v, cache=layer)
    backend.run()
    memory, sequence = backend.kv_memories[0], Sequence()
    sequence.pages[:] = 0, 1
    slots = memory.read(sequence, 0, tokens)
    given = np.stack([k, v], axis=1).reshape(slots.shape)
    if precision == "q8_0":
        assert (abs(slots - given) <= abs(given).max(axis=-1, keepdims=True) / 220 + 2**-14).all()
    else:
        np.testing.assert_allclose(slots, given, rtol=2**-8, atol=2**-17)

    pages = [page.copy() for page in memory._shares[0]._pages]
    memory.write(sequence, 0, np.zeros_like(slots))
    for start, stop in (0, 7), (7, 33), (33, tokens):
        memory.write(sequence, start, slots[start:stop])
    assert [page.tobytes() for page in memory._shares[0]._pages] == [page.tobytes() for page in pages]


def test_rmsnorm(instruction_set):
    x, weight = normal(9, 172), normal(172)
    x[3] = 0
    assert_as_defined(lambda g, x: g.rmsnorm(x, weight, 1e-5), x, rtol=1e-6)


@pytest.mark.parametrize("size", [12, 32, 80])
def test_rmsnorm_of_each_head(instruction_set, size):
    assert_as_defined(lambda g, x: g.rmsnorm(x, normal(size), 1e-5), normal(9, 3 * size), rtol=1e-6)


@pytest.mark.parametrize("size", [2, 12, 64])
def test_rotations_and_rope(instruction_set, size):
    def define(g, x):
        return g.rope(x, g.rotations(normal(size // 2), 1.3, PerStep.positions))

    assert_as_defined(define, normal(300, 3 * size), atol=2e-6)


def test_a_bias_and_a_residual_are_both_added():
    weight, bias = matrix_of(normal(40, 40)), normal(40)
    assert_as_defined(lambda g, x: g.add(x, g.matmul(x, weight, bias)), normal(13, 40), atol=1e-4)


def test_swiglu_over_the_whole_range(instruction_set):
    gate = np.concatenate([np.linspace(-110, 110, 4000), [-1e30, 1e30]], dtype=np.float32)[None]
    assert_as_defined(Graph.swiglu, gate, np.full_like(gate, 3), rtol=1e-6, atol=1e-7)


def test_a_product_with_two_readers_is_not_fused_away():
    def define(g, x):
        product = g.matmul(x, matrix_of(normal(40, 40)))
        return g.add(g.add(x, product), product)

    assert_as_defined(define, normal(5, 40), atol=1e-4)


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


def test_q4_0_is_as_defined_on_every_cpu(instruction_set):
    values, format = normal(500, 256), FORMATS["q4_0"]
    values[5] = 0
    np.testing.assert_array_equal(format.decode(encode(values, format)), rounded_to_q4_0(values))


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


@pytest.mark.parametrize(
    "define",
    [
        lambda g, a, b: g.scale(a, 0.22),
        lambda g, a, b: g.scale_by_position(a, 0.1, 3, PerStep.positions),
        lambda g, a, b: g.softcap(a, 30),
        lambda g, a, b: g.geglu(a, b),
        lambda g, a, b: g.clamped_swiglu(a, b),
        lambda g, a, b: g.rmsnorm(g.columns(a, 7, 47), normal(40), 1e-5),
        lambda g, a, b: g.unpair(a, 12),
        lambda g, a, b: g.route(a, 4, True, normal(72)),
        lambda g, a, b: g.route(a, 72, False),
    ],
)
def test_the_later_families_operations(instruction_set, define):
    sizes = np.geomspace(0.01, 10, 11)[:, None]
    assert_as_defined(define, normal(11, 72) * sizes, 5 * normal(11, 72, seed=1), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_no_operation_hides_an_overflow(bad):
    x = normal(3, 40)
    x[1, 35] = bad
    for define in lambda g, x: g.softcap(x, 30), lambda g, x: g.route(x, 2):
        for host in Cpu(1), Numpy():
            assert np.isfinite(compute(define, x, host=host)).all(axis=1).tolist() == [True, False, True]


def test_sinks_take_their_share():
    cache, sinks = CacheLayer(0, 2, 12, "f32", 300), np.float32([-200, -1, 0, 3, 8, 200])
    arguments = lambda g, *qkv: g.sink_attention(*qkv, cache, sinks), normal(530, 72), *normal(2, 530, 24)
    expected = compute(*arguments, cache=cache, host=Numpy())
    np.testing.assert_allclose(compute(*arguments, cache=cache), expected, atol=1e-5)


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("skew", [0, 100])
def test_experts_however_the_tokens_choose(threads, skew):
    def stack(rows, columns, seed):
        tiles = [matrix_of(normal(rows, columns, seed=seed + i) / 8).data for i in range(9)]
        return Matrix(FORMATS["f32"], (9, rows, columns), np.concatenate(tiles))

    weights, biases = (stack(70, 40, 0), stack(70, 40, 9), stack(40, 70, 0)), (normal(630), None, normal(360))
    x, logits = normal(101, 40), normal(101, 9) + skew * (np.arange(9) == 4)
    define = lambda g, x, logits: g.experts(x, g.route(logits, 3), *weights, "geglu", *biases)  # noqa: E731
    result = compute(define, x, logits, host=Cpu(threads))
    np.testing.assert_allclose(result, compute(define, x, logits, host=Numpy()), atol=1e-4)
    np.testing.assert_array_equal(compute(define, x[50:51], logits[50:51], host=Cpu(threads)), result[50:51])
