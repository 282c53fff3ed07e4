"""llama2.c's files and habits."""

import json
import shutil

import numpy as np
import pytest
from support import build_llama2c_model, llamapy_command, random_tokens, tokenizer_bin

import llamapy
from llamapy.sampler import Random, Sampler, Workspace


@pytest.mark.parametrize("name", ["stories260K.bin", "stories260K_v1.bin"])
def test_run_c_output_byte_for_byte(instruction_set, data, name):
    cases = json.loads((data / "stories260K-expected.json").read_text(encoding="utf-8"))
    assert cases
    for case in cases:
        result = llamapy_command(data / name, *case["args"], "-z", data / "tok512.bin")
        assert (result.returncode, result.stdout) == (0, case["stdout"].encode())
        assert b"achieved tok/s: " in result.stderr


def test_a_converted_model_still_stops_at_bos(tmp_path, data):
    llamapy.export(data / "stories260K.bin", tmp_path / "own.bin")
    converted, original = (llamapy.load(path) for path in (tmp_path / "own.bin", data / "stories260K.bin"))
    done = converted.generate("", max_tokens=None, temperature=0)
    assert done.finish_reason == "stop"
    assert done == original.generate("", max_tokens=None, temperature=0)


@pytest.mark.parametrize("tied", [True, False])
def test_the_three_versions_agree(tmp_path, tied):
    """Version 2's groups of 64 cross the rows of w2, which are 44 wide."""
    models = [llamapy.load(build_llama2c_model(tmp_path / f"{v}.bin", v, tied)) for v in (0, 1, 2)]
    first, *others = (model.logits(random_tokens(64)) for model in models)
    assert all(np.array_equal(first, other) for other in others)
    assert all(model.config.tied_classifier == tied for model in models)


def test_the_first_tokenizer_that_fits_is_taken(tmp_path, tiny_llama2c, monkeypatch):
    (tmp_path / "model").mkdir()
    model = shutil.copy(tiny_llama2c, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(llamapy.Error, match=r"no tokenizer found at .*tok264\.bin.*-z"):
        llamapy.load(model)
    (tmp_path / "model/tokenizer.bin").write_bytes(tokenizer_bin("abcdefghi"))
    with pytest.raises(llamapy.Error, match="268 tokens, but the model has 264"):
        llamapy.load(model)
    (tmp_path / "tokenizer.bin").write_bytes(tokenizer_bin("vwxyz"))
    assert llamapy.load(model).tokenizer.decode([259]) == "v"
    (tmp_path / "model/tok264.bin").write_bytes(tokenizer_bin("lmnop"))
    assert llamapy.load(model).tokenizer.decode([259]) == "l"


@pytest.mark.parametrize(("seed", "coin"), [(1, 0.28083503), (42, 0.33908522), (133742, 0.70629901)])
def test_the_generator_is_run_c_s(seed, coin):
    assert Random(seed).coin() == pytest.approx(coin, abs=1e-8)


def test_zero_is_a_real_seed():
    coins = [[random.coin() for _ in range(5)] for random in (Random(0), Random(0), Random(None))]
    assert coins[0] == coins[1] != coins[2]
    assert len(set(coins[0])) == 5


def plain_sample(logits, temperature, top_p, coin):
    p = np.exp((logits.astype(float) - logits.max()) / temperature)
    p /= p.sum()
    order = np.arange(len(p))
    if 0 < top_p < 1:
        order = np.argsort(-p, kind="stable")
        order = order[: np.searchsorted(p[order].cumsum(), top_p, side="right") + 1]
    return order[np.searchsorted(p[order].cumsum(), coin * p[order].sum(), side="right")]


@pytest.mark.parametrize("top_p", [0, 0.01, 0.5, 0.9, 1])
@pytest.mark.parametrize("temperature", [0.01, 0.7, 3])
def test_the_sampler_draws_from_the_nucleus(temperature, top_p):
    rng, workspace = np.random.default_rng(0), Workspace(77)
    sampler, coins = Sampler(temperature, top_p, 5), Random(5)
    for _ in range(200):
        logits = rng.normal(0, 3, 77).round().astype(np.float32)  # with ties
        logits[3] = -np.inf
        assert sampler.sample(logits, workspace) == plain_sample(logits, temperature, top_p, coins.coin())


@pytest.mark.parametrize("seed", range(5))
def test_softmax_rounds_as_run_c_s_running_sum_does(instruction_set, seed):
    logits, workspace = np.random.default_rng(seed).normal(0, 2, 32001).astype(np.float32), Workspace(32001)
    logits[100 * seed] = 18
    Sampler(1, 0.9, 1).sample(logits, workspace)
    weights = np.exp(logits - 18)
    assert weights.cumsum()[-1] != pytest.approx(weights.sum(dtype=float), rel=1e-4)
    np.testing.assert_allclose(workspace.probabilities[:32001], weights / weights.cumsum()[-1], rtol=1e-6)


def test_sampler_edges():
    workspace, flat = Workspace(8), np.zeros(8, np.float32)
    assert Sampler(0, 0.9, 1).sample(np.float32([0, 2, 2, 1]), workspace) == 1
    assert Sampler(1e-20, 0.9, 1).sample(np.float32([0, 2, 3, 1]), workspace) == 2
    assert Sampler(1, 1e-6, 1).sample(flat, workspace) == 0  # no token reaches the cutoff
    with pytest.raises(llamapy.Error, match="NaN"):
        Sampler(1, 0.9, 1).sample(np.float32([0, np.nan, 1]), workspace)
