"""The CUDA back end against the reference and the CPU: in numba's simulator, or with `--gpu` on a real one.

The simulator starts a Python thread for each of the GPU's, so it gets only the smallest sizes.
"""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    FAMILIES,
    ROOT,
    build_hf_model,
    llamapy_command,
    mean_kl,
    mixed_steps,
    needs,
    normal,
    random_matrix,
    random_tokens,
    reference_logits,
)

import llamapy
from llamapy.backends.cpu.backend import Cpu
from llamapy.backends.executor import Executor
from llamapy.backends.kv_memory import page_bytes
from llamapy.backends.numpy_backend import Numpy
from llamapy.backends.reference import matmul
from llamapy.backends.splitting import Placement
from llamapy.graph import Graph
from llamapy.graph.nodes import PerStep
from llamapy.kv_cache import CacheLayer, pages_for
from llamapy.kv_cache.cache import lone_batch
from llamapy.loading.devices import open_device
from llamapy.quant.formats import FORMATS
from llamapy.quant.reference import rounded_to_int8
from llamapy.quant.tiles import NamedArray

SIMULATED = os.environ["NUMBA_ENABLE_CUDASIM"] == "1"
NAMES = ["f32", "f16", "bf16", "q8_0", "q4_0"]
# The CPU may multiply in bf16, and rounds a prompt's activations to int8 where the GPU keeps f16.
MAX_KL = {"f32": 1e-9, "f16": 1e-5, "bf16": 1e-3, "q8_0": 3e-3, "q4_0": 3e-3}
SMALL = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 2, "num_key_value_heads": 1}

pytestmark = [needs("numba_cuda"), pytest.mark.filterwarnings("ignore:.*Grid size")]
on_a_gpu = pytest.mark.skipif(SIMULATED, reason="too large for the simulator; `make test-gpu` runs it")


@pytest.fixture(autouse=True)
def early_prefill(monkeypatch):
    """In the simulator, three tokens are already a prompt."""
    if SIMULATED:
        monkeypatch.setattr("llamapy.backends.cuda.lowering.MAX_DECODED", 2)


@pytest.fixture(autouse=True)
def new_arrays_hold_nan(monkeypatch):
    """Which shows if memory that was never written is ever counted.

    It is a signalling NaN, so the simulator warns of any arithmetic on it, even if the result is dropped.
    """
    from numba import cuda

    def device_array(shape, dtype, stream):
        bits = {"float16": 0x7D00, "float32": 0x7FA00000}.get(np.dtype(dtype).name, 255)
        return cuda.to_device(np.full(shape, bits, f"u{np.dtype(dtype).itemsize}").view(dtype), stream)

    monkeypatch.setattr(cuda, "device_array", device_array)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return build_hf_model(tmp_path_factory.mktemp("small"), **SMALL)


def compute(define, *inputs, layer=None, tokens=None, reference=False):
    """`define(graph, *tensors)` on arrays, all on the GPU, or else by the NumPy definitions."""
    graph, (batch, cache) = Graph(), lone_batch(tokens or [0] * len(inputs[0]), layer and [layer])
    cache.groups[0].limit = pages_for(batch.capacity)
    define(graph, *(graph.input(np.ascontiguousarray(x, np.float32)) for x in inputs))
    if reference:
        return Executor(graph.nodes, batch, cache, Placement(Numpy())).run()
    executor = Executor(graph.nodes, batch, cache, Placement(Cpu(1), open_device("cuda", None).gpu))
    assert [(split.device.name, len(split.nodes)) for split in executor.splits][1:] == [("cpu", 1)]
    values = executor.run().copy()
    if not SIMULATED:  # the second run is the CUDA graph's
        np.testing.assert_array_equal(executor.run(), values)
    executor.close()
    return values


def on_both(folder, layers=None, pages=4, **options):
    plain = llamapy.load(folder, **options)
    memory = pages * page_bytes(plain.engine.cache.layers)
    return plain, llamapy.load(folder, device="cuda", gpu_layers=layers, cache_memory=memory, **options)


def without_simulator(**variables):
    return os.environ | {"NUMBA_ENABLE_CUDASIM": "0"} | variables


def test_every_kernel_compiles_to_ptx():
    search_path = os.pathsep.join([str(ROOT / "tests"), *sys.path])

    def compile_for(capability):
        command = [sys.executable, ROOT / "tests/backends/compile_cuda.py", capability]
        return json.loads(subprocess.check_output(command, env=without_simulator(PYTHONPATH=search_path)))

    sources = "".join(path.read_text() for path in (ROOT / "llamapy/backends/cuda/kernels").glob("*.py"))
    with ThreadPoolExecutor() as pool:
        for capability, kernels in zip(["75", "90"], pool.map(compile_for, ["75", "90"]), strict=True):
            assert {x["kernel"] for x in kernels} == set(re.findall(r"@kernel.*\n *def (\w+)", sources))
            assert sum(x["kernel"] == "matmul" for x in kernels) == 4 * len(NAMES)
            for x in kernels:
                assert x["target"] == f"sm_{capability}"
                # Float64, arrays in memory and calls are slow. Only the sine's rare path may have them.
                quantized = x["kernel"] == "matmul" and FORMATS[x["format"]].quantized
                assert x["kernel"] == "rotations" or x["uses"] == ["dp4a"] * quantized, x


def check_matmul(name, tokens, rows, columns):
    from llamapy.backends.cuda.lowering import MAX_DECODED

    x, bias, (weight, values) = (
        normal(tokens, columns),
        normal(rows),
        random_matrix(FORMATS[name], rows, columns),
    )
    x[0] *= 1e6  # more than float16 holds
    decoded = tokens <= MAX_DECODED
    rounded = rounded_to_int8(x) if decoded and weight.format.quantized else x
    expected = matmul(rounded, values.astype(float), bias)
    result = compute(lambda g, x: g.matmul(x, weight, bias), x)
    error = np.abs(result - expected) / np.linalg.norm(x, axis=1, keepdims=True)
    assert error.max() < (2e-5 if decoded or name == "f32" else 2e-3)


@pytest.mark.parametrize("name", NAMES)
def test_matmul_and_embed(name, monkeypatch):
    monkeypatch.setattr("llamapy.backends.cuda.memory.UNPACKED_BYTES", 1)  # so a matrix takes several parts
    check_matmul(name, 1, 33, 70)
    check_matmul(name, 3, 70, 40)
    weight, values = random_matrix(FORMATS[name], 70, 40)
    embedded = compute(lambda g, _: g.embed(weight, PerStep.tokens), normal(2, 1), tokens=[69, 5])
    np.testing.assert_array_equal(embedded, values[[69, 5]])


def test_a_matmul_of_several_groups_of_tokens(monkeypatch):
    monkeypatch.setattr("llamapy.backends.cuda.lowering.MAX_DECODED", 32)
    check_matmul("q4_0", 9, 20, 40)


@on_a_gpu
@pytest.mark.parametrize("name", NAMES)
def test_matmul_at_real_sizes(name):
    for tokens in 1, 2, 3, 8, 13, 32, 33, 256:
        check_matmul(name, tokens, 1000, 2100)


@pytest.mark.parametrize(
    "define",
    [
        lambda g, a, b: g.add(a, b),
        lambda g, a, b: g.swiglu(g.add(a, a), b),
        lambda g, a, b: g.geglu(g.softcap(a, 30), g.scale(b, 0.3)),
        lambda g, a, b: g.rmsnorm(a, normal(72), 1e-5),
        lambda g, a, b: g.rmsnorm(a, normal(12), 1e-5),
        lambda g, a, b: g.rope(a, g.rotations(normal(6), 1.3, PerStep.positions)),
    ],
    ids=["add", "swiglu", "geglu", "rmsnorm", "rmsnorm of heads", "rope"],
)
def test_an_operation_on_its_own(define):
    inputs = normal(2, 72) * [[1], [500]], normal(2, 72, seed=1)
    np.testing.assert_allclose(compute(define, *inputs), compute(define, *inputs, reference=True), 1e-4, 1e-4)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_attention_without_rope_and_with_heads_of_two_warps():
    layer = CacheLayer(0, 1, 40, "f32")
    arguments = (
        lambda g, *qkv: g.attention(*qkv, layer),
        normal(3, 80),
        normal(3, 40),
        normal(3, 40, seed=1),
    )
    np.testing.assert_allclose(
        compute(*arguments, layer=layer), compute(*arguments, layer=layer, reference=True), atol=1e-5
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("tokens", [2, 3])
def test_a_nan_is_not_rounded_away_and_stays_in_its_row(tokens):
    x, (weight, _) = normal(tokens, 32), random_matrix(FORMATS["q8_0"], 5, 32)
    x[1, 9] = np.nan
    result = compute(lambda g, x: g.matmul(x, weight), x)
    assert np.isnan(result).tolist() == [[row == 1] * 5 for row in range(tokens)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("which", "bad"), [(1, -1e5), (2, 1e5), (2, np.nan)])
def test_what_the_cache_cannot_hold_shows_from_its_token_on(which, bad):
    layer, qkv = CacheLayer(0, 1, 12, "f16"), [normal(3, 12, seed=seed) for seed in range(3)]
    qkv[which][1, 5] = bad
    result = compute(lambda g, *qkv: g.attention(*qkv, layer), *qkv, layer=layer)
    assert np.isnan(result).tolist() == [[row >= 1] * 12 for row in range(3)]


@pytest.mark.skipif(not SIMULATED, reason="it is about the simulator")
def test_a_block_s_threads_share_an_array_whenever_they_are_switched(monkeypatch):
    from llamapy.backends.cuda import simulated

    new_array = simulated._new_array
    monkeypatch.setattr(simulated, "_new_array", lambda *shape: time.sleep(0.02) or new_array(*shape))
    arguments = lambda g, a: g.rmsnorm(a, normal(72), 1e-5), normal(2, 72)
    np.testing.assert_allclose(compute(*arguments), compute(*arguments, reference=True), 1e-4, 1e-4)


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize(
    ("name", "family"), list(zip(NAMES, ["llama", "qwen3", "yarn", "qwen2", "llama tied"], strict=True))
)
def test_a_small_model_matches_the_cpu(tmp_path, name, family, layers):
    folder = build_hf_model(tmp_path / "hf", **SMALL | FAMILIES[family] | {"head_dim": 12})
    llamapy.export(folder, tmp_path / "model.bin", dtype=name)
    plain, model = on_both(tmp_path / "model.bin", layers)
    assert mean_kl(mixed_steps(plain), mixed_steps(model)) < MAX_KL[name]


def test_layers_of_two_kinds_with_a_shared_cache_and_experts_on_the_cpu(tmp_path):
    settings = (
        FAMILIES["gemma4 moe"] | SMALL | {"head_dim": 8, "global_head_dim": 12, "num_kv_shared_layers": 1}
    )
    layers = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", *["full_attention"] * 2]}
    plain, model = on_both(build_hf_model(tmp_path, **settings | layers))
    assert mean_kl(mixed_steps(plain), mixed_steps(model)) < MAX_KL["f32"]


@pytest.mark.parametrize("window", [None, 40])
def test_a_session_goes_from_the_cpu_to_the_gpu_and_back(tmp_path, monkeypatch, window):
    """Which also has tokens attend to more pages than there are pieces, and outgrow the table of pages."""
    monkeypatch.setattr("llamapy.backends.cuda.lowering.MAX_PIECES", 2)
    monkeypatch.setattr("llamapy.backends.cuda.step.FIRST_TABLE", 3)
    folder = build_hf_model(tmp_path / "hf", family="Mistral", sliding_window=window, **SMALL)
    (plain, model), tokens = on_both(folder, pages=6), random_tokens(98)
    plain.save_session(tmp_path / "before", tokens[:95])
    model.cache.load(0, tmp_path / "before")
    logits = [model.cache.decode([(tokens[i], i, 0, True)]) for i in (95, 96)]
    model.cache.save(0, tmp_path / "after")
    plain.cache.load(0, tmp_path / "after")
    logits.append(plain.cache.decode([(tokens[97], 97, 0, True)]))
    np.testing.assert_allclose(np.concatenate(logits), reference_logits(folder, tokens)[95:], atol=1e-4)


def test_a_format_without_a_kernel_falls_back_to_the_cpu():
    (weight, values), x, g = random_matrix(FORMATS["q5_0"], 8, 32), normal(1, 32), Graph()
    norm = np.ones(8).view(NamedArray)
    norm.name = "norm"
    g.rmsnorm(g.matmul(g.input(x), weight), norm, 0)
    executor = Executor(g.nodes, *lone_batch([0]), Placement(Cpu(1), open_device("cuda", None).gpu))
    assert [split.device.name for split in executor.splits] == ["cuda", "cpu", "cuda", "cpu"]
    expected = rounded_to_int8(x) @ values.T
    np.testing.assert_allclose(executor.run(), expected / np.sqrt((expected**2).mean()), atol=1e-4)


def test_decoding_takes_ten_launches_a_layer(small, monkeypatch):
    from llamapy.backends.cuda.lowering import Lowering

    launched = []
    monkeypatch.setattr(
        Lowering, "_launch", lambda _, kernel, *rest: lambda: launched.append(kernel.__name__)
    )
    monkeypatch.setattr("llamapy.backends.cuda.primitives.recorded", lambda stream, launch: launch)
    llamapy.load(small, quantize="q8_0", device="cuda").logits([1])
    layer = "rmsnorm matmul store_kv attend combine matmul rmsnorm matmul swiglu matmul"
    assert launched[:12] == f"embed rotations {layer}".split()


def test_any_thread_may_run_a_step_and_closing_ends_the_streams(small):
    plain, model = on_both(small)
    stream = model.stream([1], 5, temperature=0)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(next, stream).result() == next(plain.stream([1], 5, temperature=0))
    model.close()
    with pytest.raises(llamapy.Error, match="the model is closed"):
        stream.result()


def test_the_command_line(small):
    arguments = "run", small, "-i", "a", "-t", 0, "--max-tokens", 2
    done = llamapy_command(*arguments, "--device", "cuda", "--gpu-layers", 1, "--cache-memory", "25kB")
    assert (done.returncode, done.stdout) == (0, llamapy_command(*arguments).stdout)
    assert b"Warning" not in done.stderr


def test_without_a_driver_or_a_gpu_there_is_one_line(small):
    done = llamapy_command("run", small, "--device", "cuda", env=without_simulator(CUDA_VISIBLE_DEVICES=""))
    assert (done.returncode, done.stdout) == (1, b"")
    assert re.fullmatch(rb"llamapy: .*(no NVIDIA driver is installed|finds no GPU).*\n", done.stderr)


@on_a_gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(tmp_path, family):
    folder, tokens = build_hf_model(tmp_path, **FAMILIES[family]), random_tokens(300)
    with llamapy.load(folder, device="cuda") as model:
        logits = [model.cache.decode([(token, i, 0, True) for i, token in enumerate(tokens[:290])])]
        logits += [model.cache.decode([(tokens[i], i, 0, True)]) for i in range(290, 300)]
    assert mean_kl(reference_logits(folder, tokens), np.concatenate(logits)) < MAX_KL["f32"]


@on_a_gpu
@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("name", NAMES)
def test_a_wider_model_matches_the_cpu(tmp_path, name, layers):
    shape = {
        "hidden_size": 1280,
        "intermediate_size": 1100,
        "num_attention_heads": 10,
        "num_hidden_layers": 3,
    }
    llamapy.export(
        build_hf_model(tmp_path / "hf", initializer_range=0.03, **shape), tmp_path / "m.bin", dtype=name
    )
    plain, model = on_both(tmp_path / "m.bin", layers, pages=30)
    assert mean_kl(mixed_steps(plain, 270), mixed_steps(model, 270)) < MAX_KL[name]


@on_a_gpu
def test_stories_gives_the_cpus_text_alone_and_in_a_batch(data):
    plain, model = (llamapy.load(data / "stories260K.bin", device=device) for device in ("cpu", "cuda"))
    prompts = ["Once upon a time", "", "Tom and Lily went to the park. " * 9]
    expected = [plain.generate(prompt, 60, temperature=0).text for prompt in prompts]
    assert model.generate(prompts[0], 60, temperature=0).text == expected[0]
    assert [done.text for done in model.generate(prompts, 60, temperature=0)] == expected


@on_a_gpu
def test_closing_gives_the_memory_back(small):
    gpu = open_device("cuda", None).gpu
    model = llamapy.load(small, device="cuda", cache_memory="256MB")
    model.generate([1], 3)
    before = gpu.free_bytes()
    model.close()
    assert gpu.free_bytes() - before > 250e6
