"""Seeded cuts and corruptions of each format: the outcome is an `Error`, or a model that runs."""

import json
import os
import random
import shutil
import struct
import tracemalloc

import pytest
from support import FAMILIES, build_hf_model, build_llama_2
from test_pytorch import save_meta, save_training_checkpoint

import llamapy
from llamapy import Error
from llamapy.formats.gguf import header

pytestmark = pytest.mark.filterwarnings("error")  # a warning would be a second line for the user

ROUNDS = int(os.environ.get("DAMAGE_ROUNDS", 200))
# The tokenizer's kind, the format, the dtype, and the file to damage if it is not the model's own.
KINDS = [
    "scored bin q8_0",
    "bytes bin q8_0",
    "scored gguf f32",
    "bytes gguf f16",
    "scored llama2c-v0 f32",
    "scored llama2c-v1 f32",
    "scored llama2c-v2 q8_0",
    "scored llama2c-v0 f32 tokenizer.bin",
    "bytes hf f32 model/model.safetensors",
    "scored llama2c-v0 f32 tokenizer.model",
]


@pytest.fixture(scope="module")
def sources(tmp_path_factory, llama_2):
    scored = tmp_path_factory.mktemp("scored") / "m.gguf"
    llamapy.export(llama_2, scored)
    return {"scored": scored, "bytes": build_hf_model(tmp_path_factory.mktemp("bytes"), **FAMILIES["llama3"])}


@pytest.fixture(autouse=True)
def little_memory(capfd):
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300e6
    assert "panicked" not in capfd.readouterr().err


def runs(model, format=None):
    try:
        with llamapy.load(model) as loaded:
            assert len(loaded.generate("a b é", 2, ignore_eos=True).tokens) in (1, 2)
        if format:
            llamapy.export(model, model.with_name(format), format=format, force=True)
    except Error:
        return False
    return True


def rewrite(path, content):
    path.unlink()  # an earlier model may still have it mapped
    path.write_bytes(content)


def header_length(path, content):
    if content.startswith(b"GGUF"):
        return header.read(path).tensors[0].offset
    if content.startswith(b"LLAMAPY"):
        length = struct.unpack_from("<I", content, 12)[0]
        return 80 + length + json.loads(content[16 : 16 + length])["tokenizer"]["size"]
    return {".safetensors": 2500, ".bin": len(content), ".model": len(content), ".pt": 3000}.get(
        path.suffix, 48
    )


@pytest.mark.parametrize("kind", [*KINDS, "pt"])
def test_cut_and_corrupt_bytes(tmp_path, sources, llama_2, kind):
    if kind == "pt":
        model = victim = save_training_checkpoint(tmp_path / "ckpt.pt", llama_2)
    else:
        source, format, dtype, *other = kind.split()
        model, victim = tmp_path / "model", tmp_path / (other[0] if other else "model")
        llamapy.export(sources[source], model, dtype, format=format)
        if victim.name == "tokenizer.model":
            shutil.copy(llama_2 / victim.name, victim)
            victim.with_suffix(".bin").unlink()
    whole, rng = victim.read_bytes(), random.Random(0)
    length = header_length(victim, whole)
    assert runs(model)
    for _ in range(ROUNDS // 5):
        rewrite(victim, whole[: min(int(len(whole) ** rng.random()), len(whole) - 40)])
        with pytest.raises(Error, match=r"truncated|empty|tokenizer|archive"):
            llamapy.load(model)

    outcomes = set()
    for _ in range(ROUNDS):
        damaged = bytearray(whole)
        # Settings are at the header's two ends, and the last choice may hit the weights.
        near = rng.randrange(min(length, 1200))
        place = rng.choice([near, length - 1 - near, rng.randrange(length), rng.randrange(len(whole))])
        for offset in range(place, min(place + rng.choice([1, 1, 4]), len(whole))):
            damaged[offset] = rng.choice([*b"0123456789-.", 0, 1, 127, 255, rng.randrange(256)])
        rewrite(victim, damaged)
        outcomes.add(runs(model, rng.choice([None] * 6 + ["gguf", "hf"])))
    assert outcomes == {True, False}


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2**31 - 1,
    10**400,
    1e-320,
    1e37,
    float("nan"),
    0.5,
    "",
    "a",
    [],
    [[]],
    [1],
    {},
    {"a": {}},
]


def spoil(content, rng):
    """Put an odd value somewhere in a JSON document."""
    key = rng.choice(list(content) if isinstance(content, dict) else range(len(content)))
    if isinstance(content[key], dict | list) and content[key] and rng.random() < 0.8:
        spoil(content[key], rng)
    else:
        content[key] = rng.choice(ODD_VALUES)


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer_config.json", "tokenizer.json", "params.json", "header", "vocabulary"]
)
def test_settings_of_the_wrong_kind(tmp_path, sources, llama_2, name):
    model, before, after, room = tmp_path / "model", b"", b"", 0
    if name == "params.json":
        save_meta(model, llama_2, 2, rope_theta=1e4, use_scaled_rope=True, head_dim=12, max_seq_len=99)
    elif name == "tokenizer.json":
        shutil.copytree(sources["bytes"], model)
    elif name.endswith(".json"):
        build_llama_2(model, **FAMILIES["qwen2 yarn"], vocab_size=301)
        added = {"300": {"content": "<end>", "special": True}}
        settings = {"added_tokens_decoder": added, "eos_token": {"content": "<end>"}, "bos_token": "<s>"}
        (model / "tokenizer_config.json").write_text(json.dumps(settings))
    else:
        llamapy.export(sources["bytes" if name == "header" else "scored"], model)
    victim = model / name if model.is_dir() else model
    text = victim.read_bytes()
    if not model.is_dir():
        start, room = 16, struct.unpack_from("<I", text, 12)[0]
        if name == "vocabulary":
            start, room = -(-(16 + room) // 64) * 64, json.loads(text[16 : 16 + room])["tokenizer"]["size"]
        before, text, after = text[:start], text[start : start + room], text[start + room :]

    rng, outcomes = random.Random(0), set()
    for _ in range(ROUNDS):
        content = json.loads(text)
        spoil(content, rng)
        spoilt = json.dumps(content, separators=(",", ":"), ensure_ascii=False).encode()
        rewrite(victim, before + spoilt.ljust(room) + after)
        outcomes.add(runs(model, rng.choice(["bin", "gguf", "hf", "llama2c-v1"])))
    assert outcomes == {True, False}


@pytest.mark.parametrize("family", ["smollm3", "qwen3 moe", "ministral3", "phi4 mini", "gemma4 e", "gpt-oss"])
@pytest.mark.parametrize("format", ["hf", "bin"])
def test_a_later_family_s_settings_of_the_wrong_kind(tmp_path, family, format):
    llamapy.export(
        build_hf_model(tmp_path / "source", **FAMILIES[family]), model := tmp_path / "m", format=format
    )
    victim, rng, outcomes = model / "config.json" if format == "hf" else model, random.Random(0), set()
    whole = victim.read_bytes()
    start, room = (0, len(whole)) if format == "hf" else (16, struct.unpack_from("<I", whole, 12)[0])
    for _ in range(ROUNDS // 2):
        content = json.loads(whole[start : start + room])
        spoil(content.get("config", content), rng)
        spoilt = json.dumps(content, separators=(",", ":")).encode()
        rewrite(victim, whole[:start] + spoilt.ljust(room) + whole[start + room :])
        outcomes.add(runs(model, rng.choice(["bin", "gguf", "hf"])))
    assert False in outcomes
