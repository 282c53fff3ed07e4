"""llama2.c's files and habits."""

import json
import shutil

import numpy as np
import pytest
from support import build_llama2c_model, llamapy_command, random_tokens, tokenizer_bin

import llamapy
from llamapy.sampling.sampler import Random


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
