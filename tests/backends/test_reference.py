"""`--device numpy`: the definitions against `transformers`, and the engine on top of them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from support import (
    FAMILIES,
    build_hf_model,
    check_pages,
    llamapy_command,
    mixed_steps,
    random_tokens,
    reference_logits,
)

import llamapy
from llamapy import families
from llamapy.backends import reference_extended as reference
from llamapy.families.assembly import cache_layers
from llamapy.loading.plain import load_plain
from llamapy.model import RunState
from llamapy.quant.formats import F32

WITHOUT_A_COMPILER = """
import sys
sys.modules.update(llvmlite=None, numba=None)  # importing either now fails
from llamapy.cli import main
sys.exit(main())
"""


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(tmp_path, family):
    folder, tokens = build_hf_model(tmp_path, **FAMILIES[family]), random_tokens(300)
    expected = reference_logits(folder, tokens)
    np.testing.assert_allclose(llamapy.load(folder, device="numpy").logits(tokens), expected, 0, 1e-3)

    config, weights, _ = load_plain(folder)  # and with no engine, in two steps
    record, layers = families.FAMILIES[config.family], cache_layers(config, F32)
    own = [reference.KeysAndValues.empty(x.kv_heads, x.head_size, x.window) for x in layers]
    cache = [own[record.cache_owner(config, index)] for index in range(config.n_layers)]
    for start, stop in (0, 200), (200, 300):
        state = RunState(tokens[start:stop], range(start, stop), [0, -1], cache)
        logits = record.forward(reference, config, weights, state)
        np.testing.assert_allclose(logits, expected[[start, stop - 1]], 0, 1e-3)
        assert logits.dtype == np.float32


def run_without_a_compiler(*arguments):
    command = [sys.executable, "-c", WITHOUT_A_COMPILER, *map(str, arguments), "--device", "numpy"]
    return subprocess.check_output(command, encoding="utf-8")


def test_it_needs_no_compiler(tiny_llama2c):
    expected = llamapy.load(tiny_llama2c).generate("ab", 20, seed=1).text
    printed = run_without_a_compiler(tiny_llama2c, "-i", "ab", "-s", 1, "--max-tokens", 20)
    assert printed.split() == f"ab{expected}".split()


def test_it_tells_run_c_s_greedy_story(data):
    cases = json.loads((data / "stories260K-expected.json").read_text())
    greedy = [case for case in cases if " -t 0 " in f" {' '.join(case['args'])} "]
    assert greedy
    for case in greedy:
        assert run_without_a_compiler(data / "stories260K.bin", *case["args"]) == case["stdout"]


def test_info_names_it(tiny):
    facts = json.loads(llamapy_command("info", tiny, "--device", "numpy", "--json").stdout)
    assert facts["kernels"] == "numpy"
    assert facts["memory_bytes"] > 8 * facts["parameters"]


def test_forks_and_edits_of_sequences(tiny):
    ours, kernels = (mixed_steps(llamapy.load(tiny, device=device), 40) for device in ("numpy", "cpu"))
    np.testing.assert_allclose(ours, kernels, atol=1e-4)


def test_batches_options_and_drafts_give_the_kernels_text(tiny):
    prompts = [random_tokens(length, seed=length) for length in (1, 40, 300)]
    options = {"max_tokens": 20, "seed": 2, "top_k": 20, "min_p": 0.05, "repeat_penalty": 1.2}
    expected = llamapy.load(tiny).generate(prompts, **options)
    for draft in None, tiny:
        model = llamapy.load(tiny, device="numpy", draft=draft)
        assert (model.generate(prompts, **options), model.speculate) == (expected, bool(draft))
        check_pages(model)


@pytest.mark.parametrize("source", ["tiny", "tiny_window", "tiny_mixed"])
def test_sessions_cross_between_devices(request, source, tmp_path):
    folder, tokens = request.getfixturevalue(source), random_tokens(150)
    expected = reference_logits(folder, tokens)[-1]
    for first, second in ("numpy", "cpu"), ("cpu", "numpy"):
        llamapy.load(folder, device=first).save_session(tmp_path / first, tokens[:-1])
        cache = llamapy.load(folder, device=second).cache
        cache.load(0, tmp_path / first)
        logits = cache.decode([(tokens[-1], 149, 0, True)])[0]
        np.testing.assert_allclose(logits, expected, atol=0.1 if source == "tiny_window" else 1e-3)


def test_a_trace_shows_the_definitions_values(tiny):
    traces = (llamapy.load(tiny, device=device).trace("the lazy fox") for device in ("numpy", "cpu"))
    for (node, ours), (same, kernels) in zip(*traces, strict=True):
        assert node.name == same.name
        np.testing.assert_allclose(ours, kernels, atol=1e-4)


def test_keys_that_overflow_the_cache_are_an_error(tmp_path):
    from safetensors.numpy import load_file, save_file

    folder = build_hf_model(tmp_path, "float16")
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.1.self_attn.k_proj.weight"] *= 6e4
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(llamapy.Error, match="exceed 16 bits"):
        llamapy.load(folder, device="numpy").generate("the fox", 1)
