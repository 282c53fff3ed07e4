"""Saving and restoring the KV cache."""

import json
import random
import shutil
import struct

import numpy as np
import pytest
import torch
import transformers
import xxhash
from support import build_hf_model, edit_json, llamapy_command, prose, random_tokens, record_steps

import llamapy


@pytest.fixture
def saved(tmp_path, tiny):
    llamapy.load(tiny).save_session(tmp_path / "s.kv", random_tokens(50))
    return tmp_path / "s.kv"


def version_1(header, data):
    """As docs/session-format.md has it."""
    text = json.dumps(header).encode()
    body = b"LLAMAKV\0" + struct.pack("<II", 1, len(text)) + text + data
    return body + xxhash.xxh3_128_digest(body)


def parts(path):
    content = path.read_bytes()
    length = int.from_bytes(content[12:16], "little")
    return json.loads(content[16 : 16 + length]), content[16 + length : -16]


def test_the_format_and_the_fingerprint_stay_as_released(tmp_path, tiny_llama2c):
    model, path = llamapy.load(tiny_llama2c), tmp_path / "s"
    header = {"model": "409fb38f94a0f887ffc19dabe1c80d6b", "tokens": [1, 5], "positions": [0, 1]}
    header |= {"first": 0, "edited": None, "messages": None}
    data = np.arange(2 * 2 * 2 * 4 * 8, dtype="<f4").tobytes()
    path.write_bytes(version_1(header, data))
    model.cache.load(3, path)
    model.cache.save(3, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_the_data_is_transformers_cache(saved, tiny):
    with torch.no_grad():
        cache = transformers.AutoModelForCausalLM.from_pretrained(tiny)(torch.tensor([random_tokens(50)]))
    ours = np.frombuffer(parts(saved)[1], "<f4").reshape(50, 2, 2, 2, 12)
    for index, layer in enumerate(cache.past_key_values.layers):
        keys = layer.keys[0].reshape(2, 50, 2, 6).transpose(2, 3).reshape(2, 50, 12)  # pairs side by side
        np.testing.assert_allclose(ours[:, index, 0], keys.transpose(0, 1), atol=1e-4)
        np.testing.assert_allclose(ours[:, index, 1], layer.values[0].transpose(0, 1), atol=1e-4)


def test_a_restore_computes_nothing_and_survives_a_conversion(tmp_path, saved, tiny, tiny_gguf):
    llamapy.export(tiny, tmp_path / "m.bin")
    for source in tiny, tiny_gguf, tmp_path / "m.bin":
        model = llamapy.load(source)
        steps = record_steps(model)
        assert model.load_session(saved) == (random_tokens(50), None)
        model.generate([*random_tokens(50), 7], 1)
        assert steps == [[1]]


def refused(model, path, message):
    before = path.read_bytes()
    for call in model.load_session, lambda path: model.save_session(path, "a"):
        with pytest.raises(llamapy.Error, match=message):
            call(path)
    assert (path.read_bytes(), model.cache.used_pages) == (before, 0)


def test_another_model_s_file_is_left_untouched(tmp_path, saved, tiny):
    edit_json(shutil.copytree(tiny, tmp_path / "epsilon") / "config.json", rms_norm_eps=0.01)
    weights = shutil.copytree(tiny, tmp_path / "one weight") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9000] + bytes(4) + weights.read_bytes()[-8996:])
    for source in tmp_path / "epsilon", weights.parent, build_hf_model(tmp_path / "other", hidden_size=48):
        refused(llamapy.load(source), saved, "another model")
    refused(llamapy.load(tiny, quantize="q8_0"), saved, "another model")


def test_a_damaged_file_is_left_untouched(saved, tiny):
    model, whole, rng = llamapy.load(tiny), saved.read_bytes(), random.Random(0)
    for at in [*range(20), *rng.sample(range(len(whole)), 40), len(whole) - 1]:
        for content in whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]:
            saved.write_bytes(content)
            refused(model, saved, "not a session|damaged|upgrade")


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": [300] * 50},
        {"tokens": [1] * 51, "positions": list(range(51))},
        {"positions": list(range(1, 51))},
        {"positions": [0] * 50, "edited": 0},
        {"positions": list(range(2**40, 2**40 + 50)), "edited": 0},
        {"first": 32},
        {"first": 5},
        {"first": -32},
        {"edited": "x"},
        {"messages": [1]},
        {"more": 1},
    ],
    ids=lambda change: str(change)[:30],
)
def test_a_header_that_lies_under_a_right_checksum(saved, tiny, change):
    header, data = parts(saved)
    saved.write_bytes(version_1(header | change, data))
    with pytest.raises(llamapy.Error, match=r"s\.kv"):
        llamapy.load(tiny).load_session(saved)


def test_too_little_room(saved, tiny):
    with pytest.raises(llamapy.Error, match="needs a context of 50 tokens"):
        llamapy.load(tiny, context=49).load_session(saved)


def test_run_reads_its_prompt_from_a_session(tmp_path, tiny):
    arguments = [tiny, "-i", prose(30), "-s", 1, "-n", 0, "--context", 200, "--logit-bias", "1=-inf"]
    first, second = (llamapy_command(*arguments, "--session", tmp_path / "new" / "s") for _ in range(2))
    assert first.stdout == second.stdout == llamapy_command(*arguments).stdout
    length = len(llamapy.load(tiny).prompt_tokens(prose(30)))
    assert f"{length - 1} of the prompt's {length} tokens came from" in second.stderr.decode()

    (tmp_path / "notes").write_text("my notes, which are not a session")
    for path in tmp_path / "notes", tmp_path / "notes" / "s", tmp_path:
        result = llamapy_command(*arguments, "--session", path)
        assert (result.returncode, result.stdout, result.stderr.count(b"\n")) == (1, b"", 1)
    assert (tmp_path / "notes").read_text().startswith("my notes")
