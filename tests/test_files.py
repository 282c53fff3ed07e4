"""Our `.bin`, exporting, and files that are not what they should be."""

import gzip
import json
import random
import shutil
import struct

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import build_hf_model, build_llama2c_model, random_tokens, tokenizer_bin

import llamapy
from llamapy import Error
from llamapy.formats.locate import is_hub_id

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"


@pytest.fixture(scope="module")
def own(tmp_path_factory, tiny):
    path = tmp_path_factory.mktemp("own") / "model.bin"
    llamapy.export(tiny, path, "q8_0")
    return path


@pytest.fixture
def folder(tmp_path, tiny):
    return shutil.copytree(tiny, tmp_path / "copy")


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def weight_by_the_book(data, format, columns, row, column):
    """One weight, found with nothing but docs/bin-format.md."""
    size = {"f32": 4096, "f16": 2048, "bf16": 2048, "q8_0": 1088, "q4_0": 576}[format]
    block, r, c = data[(row // 32 * -(-columns // 32) + column // 32) * size :], row % 32, column % 32
    if format in ("f32", "f16"):
        return np.frombuffer(block, {"f32": "<f4", "f16": "<f2"}[format], 1024)[32 * c + r]
    if format == "bf16":
        return struct.unpack("<f", b"\0\0" + block[2 * (64 * (c // 2) + 2 * r + c % 2) :][:2])[0]
    scale = float(np.frombuffer(block[size - 64 : size], "<f2")[r])
    if format == "q8_0":
        return (block[128 * (c // 4) + 4 * r + c % 4] - 128) * scale
    return ((block[128 * (c % 16 // 4) + 4 * r + c % 4] >> 4 * (c // 16) & 15) - 8) * scale


@pytest.mark.parametrize(
    ("dtype", "error"), [("f32", 0), ("f16", 3e-4), ("bf16", 3e-3), ("q8_0", 4e-3), ("q4_0", 0.07)]
)
def test_version_1_is_as_specified(tmp_path, tiny, dtype, error):
    llamapy.export(tiny, tmp_path / "m.bin", dtype)
    content = (tmp_path / "m.bin").read_bytes()
    magic, version, length = struct.unpack_from("<8sII", content)
    header, data = json.loads(content[16 : 16 + length]), content[-(-(16 + length) // 64) * 64 :]
    assert (magic, version, len(data)) == (b"LLAMAPY\0", 1, header["size"])
    assert header.keys() == {"config", "stop_ids", "metadata", "tokenizer", "tensors", "size"}
    assert data[: header["tokenizer"]["size"]] == (tiny / "tokenizer.json").read_bytes()
    assert all(entry["offset"] % 64 == 0 for entry in header["tensors"].values())

    entry, rng = header["tensors"]["layers.1.w2"], random.Random(0)
    assert (entry["format"], entry["shape"], entry["layout"]) == (dtype, [72, 172], "tiles32x32")
    expected = load_file(tiny / "model.safetensors")["model.layers.1.mlp.down_proj.weight"]
    for row, column in ((rng.randrange(72), rng.randrange(172)) for _ in range(300)):
        stored = weight_by_the_book(data[entry["offset"] :], dtype, 172, row, column)
        assert abs(stored - expected[row, column]) <= error


def test_loading_maps_the_file(own):
    assert not llamapy.load(own).weights.layers[0].wq.data.flags.writeable


def test_every_route_gives_the_same_model(tmp_path, tiny, own):
    llamapy.export(tiny, tmp_path / "f32.bin")
    llamapy.export(tmp_path / "f32.bin", tmp_path / "q8.bin", "q8_0")
    llamapy.export(own, tmp_path / "copy.bin")
    assert (tmp_path / "q8.bin").read_bytes() == (tmp_path / "copy.bin").read_bytes() == own.read_bytes()
    tokens = random_tokens(50)
    np.testing.assert_array_equal(
        llamapy.load(tiny, quantize="q8_0").logits(tokens), llamapy.load(own).logits(tokens)
    )


def test_conversion_in_chunks_changes_nothing(tmp_path, tiny, own, monkeypatch):
    source = build_llama2c_model(tmp_path / "v2.bin", version=2)
    llamapy.export(source, tmp_path / "whole.bin")
    monkeypatch.setattr("llamapy.formats.checkpoint.CHUNK_WEIGHTS", 1)
    for source_path, dtype, expected in (tiny, "q8_0", own), (source, None, tmp_path / "whole.bin"):
        llamapy.export(source_path, tmp_path / "chunked.bin", dtype, force=True)
        assert (tmp_path / "chunked.bin").read_bytes() == expected.read_bytes()


@pytest.mark.parametrize(("dtype", "name"), [("bfloat16", "bf16"), ("float16", "f16")])
def test_weights_keep_their_stored_width(tmp_path, dtype, name):
    weights = llamapy.load(build_hf_model(tmp_path, dtype, tie_word_embeddings=True)).weights
    assert weights.layers[0].wq.format.name == name
    assert weights.classifier is weights.token_embedding


def test_export_harms_no_file(tmp_path, tiny, own):
    output = tmp_path / "out.bin"
    shutil.copy(own, output)
    llamapy.export(tiny, output, "q8_0")  # the same content needs no --force

    def interrupt(task, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(Error, match="--force"):
        llamapy.export(tiny, output, "f16")
    with pytest.raises(Error, match="this is the source"):
        llamapy.export(output, output, "f16", force=True)
    with pytest.raises(KeyboardInterrupt):
        llamapy.export(tiny, output, "f16", force=True, progress=interrupt)
    assert list(tmp_path.iterdir()) == [output]
    assert output.read_bytes() == own.read_bytes()
    llamapy.export(tiny, output, "f16", force=True)
    assert llamapy.load(output).weights.classifier.format.name == "f16"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (LFS, "Git LFS pointer to 269,060,552 bytes"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"Entry not found", "not a model.*Entry not found"),
        (b"GGUF\3\0\0\0", "truncated"),
        (b"PK\3\4 archive/data.pkl", "truncated"),
        (gzip.compress(b"model", mtime=0), "unpack"),
        (random.Random(0).randbytes(5000), "not a model"),
        (tokenizer_bin(), "a tokenizer, not a model"),
        (b"24ka\7" + bytes(300), "version 7"),
        (b"LLAMAPY\0\2" + bytes(300), "version 2.*upgrade"),
        (struct.pack("<7i", 5120, 13824, 40, 40, 40, 32000, 4096), "truncated: it has 28 of 51,410,"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_file_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "m.bin").write_bytes(content)
    with pytest.raises(Error, match=rf"m\.bin: .*{message}"):
        llamapy.load(tmp_path / "m.bin")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_bad_file_in_a_folder_is_named(folder, name):
    whole = (folder / name).read_bytes()
    for content, message in (LFS, "Git LFS"), (b"", "empty"), (whole[:-9], "truncated|not valid JSON"):
        (folder / name).write_bytes(content)
        with pytest.raises(Error, match=rf"{name}: .*({message})"):
            llamapy.load(folder)
    (folder / name).unlink()
    with pytest.raises(Error, match=f"no {name}"):
        llamapy.load(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type 'dynamic'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        (
            {"intermediate_size": 100},
            r"gate_proj\.weight is \(172, 72\), but the config makes it \(100, 72\)",
        ),
        ({"num_hidden_layers": 10**9}, r"layers\.2\.input_layernorm\.weight is missing"),
        ({"num_hidden_layers": 1}, "has no place"),
        ({"num_key_value_heads": 4}, "evenly"),
        ({"vocab_size": "many"}, "vocab_size"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused(folder, settings, message):
    edit_config(folder, **settings)
    with pytest.raises(Error, match=message):
        llamapy.load(folder)


def test_the_classifier_is_tied_only_if_it_really_is(folder):
    tensors = load_file(folder / "model.safetensors")
    edit_config(folder, tie_word_embeddings=True)
    assert not llamapy.load(folder).config.tied_classifier
    save_file(
        tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, folder / "model.safetensors"
    )
    assert llamapy.load(folder).config.tied_classifier
    edit_config(folder, tie_word_embeddings=False)
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(Error, match=r"lm_head\.weight is missing"):
        llamapy.load(folder)


def test_a_wrong_tokenizer(tiny_llama2c, tiny, own):
    with pytest.raises(Error, match=r"wrong tokenizer: it has 2\d\d tokens, but the model has 264"):
        llamapy.load(tiny_llama2c, tokenizer=tiny / "tokenizer.json")
    with pytest.raises(Error, match="264 tokens, but the model has 300"):
        llamapy.load(own, tokenizer=tiny_llama2c.with_name("tokenizer.bin"))
    with pytest.raises(Error, match="this is a model"):
        llamapy.load(tiny_llama2c, tokenizer=own)


def test_a_nan_weight_is_an_error_not_a_token(tmp_path, own):
    content = bytearray(own.read_bytes())
    length = struct.unpack_from("<I", content, 12)[0]
    offset = json.loads(content[16 : 16 + length])["tensors"]["layers.0.w1"]["offset"]
    struct.pack_into("<e", content, -(-(16 + length) // 64) * 64 + offset + 1024, np.nan)
    (tmp_path / "nan.bin").write_bytes(content)
    with pytest.raises(Error, match="NaN"):
        llamapy.load(tmp_path / "nan.bin").generate("a")


@pytest.mark.parametrize("kind", ["own", 0, 1, 2, "tokenizer"])
def test_damage_gives_an_error_or_a_model_that_runs(tmp_path, own, kind):
    model = tmp_path / "m.bin"
    if kind == "own":
        shutil.copy(own, model)
    else:
        build_llama2c_model(model, 0 if kind == "tokenizer" else kind)
    victim = tmp_path / "tokenizer.bin" if kind == "tokenizer" else model
    whole, rng = victim.read_bytes(), random.Random(0)
    for _ in range(40):
        victim.write_bytes(whole[: int(len(whole) ** rng.random()) - 1])
        with pytest.raises(Error, match=r"truncated|empty|tokenizer"):
            llamapy.load(model)

    refused, header = 0, 48 if isinstance(kind, int) else min(3500, len(whole))
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[rng.randrange(header)] = rng.choice([*b"0123456789-.", 0, 255, rng.randrange(256)])
        victim.unlink()
        victim.write_bytes(damaged)
        try:
            assert len(llamapy.load(model).generate("a b", 2, ignore_eos=True).tokens) in (1, 2)
        except Error:
            refused += 1
    assert refused


def test_what_is_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert all(map(is_hub_id, ["owner/name", "owner/Llama-3.2-1B", "owner/name/file.gguf"]))
    assert not any(map(is_hub_id, ["name", "models/name", "out/model.bin", "./a/b", "/a/b", "../a", "~/a"]))
