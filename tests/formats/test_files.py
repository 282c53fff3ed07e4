"""Our `.bin`, exporting, and files that are not what they should be."""

import gzip
import json
import random
import shutil
import struct

import numpy as np
import pytest
import xxhash
from safetensors.numpy import load_file, save_file
from support import (
    build_hf_model,
    build_llama2c_model,
    edit_json,
    random_tokens,
    tokenizer_bin,
    without_checksum,
)

import llamapy
from llamapy import Error

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"


@pytest.fixture(scope="module")
def own(tmp_path_factory, tiny):
    path = tmp_path_factory.mktemp("own") / "model.bin"
    llamapy.export(tiny, path, "q8_0")
    return path


@pytest.fixture
def folder(tmp_path, tiny):
    return shutil.copytree(tiny, tmp_path / "copy")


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
    assert header.keys() == {
        "config",
        "stop_ids",
        "metadata",
        "tokenizer",
        "tensors",
        "checksum_from",
        "family",
        "size",
    }
    assert data[: header["tokenizer"]["size"]] == (tiny / "tokenizer.json").read_bytes()
    assert xxhash.xxh3_128_digest(data[header["checksum_from"] : -16]) == data[-16:]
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
    assert weights.classifier.data is weights.token_embedding.data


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
        (b"tjgg\3\0\0\0", "from before GGUF"),
        (bytes(257) + b"ustar\0" + bytes(300), "unpack"),
        (b"PK\3\4 model.bin", "unpack"),
        (b"ak42\1" + bytes(300), "magic misspelt"),
        (b"GGUF\1\0\0\0" + bytes(300), "GGUF version 1"),
        (b"GGUF\0\0\0\3" + bytes(300), "big-endian"),
        (b"GGUF\3\0\0\0" + struct.pack("<QQ", 2**60, 0), "count of 1,152,"),
        (np.uint16([1, 403, 407, 261, 378] * 99).tobytes(), "token ids"),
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
        ({"head_dim": 13}, "needs an even one"),
        ({"model_type": "mamba"}, "model_type 'mamba'"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (
            {"rope_scaling": {"rope_type": "yarn", "factor": 2, "llama_4_scaling_beta": 1}},
            "llama_4_scaling_beta",
        ),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor is missing"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 10}}}, "full_attention"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, "layers that differ"),
        ({"model_type": "qwen2"}, r"q_proj\.bias is missing"),
        ({"auto_map": {"AutoModelForCausalLM": "custom.Model"}}, "code of its own"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused(folder, settings, message):
    edit_json(folder / "config.json", **settings)
    with pytest.raises(Error, match=message):
        llamapy.load(folder)


def test_the_classifier_is_tied_only_if_it_really_is(folder):
    tensors = load_file(folder / "model.safetensors")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert not llamapy.load(folder).config.tied_classifier
    save_file(
        tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, folder / "model.safetensors"
    )
    assert llamapy.load(folder).config.tied_classifier
    edit_json(folder / "config.json", tie_word_embeddings=False)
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
    (tmp_path / "nan.bin").write_bytes(without_checksum(content))
    with pytest.raises(Error, match="NaN"):
        llamapy.load(tmp_path / "nan.bin").generate("a")


def test_a_file_without_the_later_config_keys_opens(tmp_path, own):
    content = own.read_bytes()
    length = struct.unpack_from("<I", content, 12)[0]
    header = json.loads(content[16 : 16 + length])
    for key in ("rope_scaling", "sliding_window", "qkv_bias", "qk_norm"):
        del header["config"][key]
    (tmp_path / "m.bin").write_bytes(
        content[:16] + json.dumps(header).encode().ljust(length) + content[16 + length :]
    )
    np.testing.assert_array_equal(
        llamapy.load(tmp_path / "m.bin").logits([1, 2]), llamapy.load(own).logits([1, 2])
    )


def test_a_download_that_was_only_preallocated(tmp_path, own, tiny_gguf, folder):
    for file, model in (own, None), (tiny_gguf, None), (folder / "model.safetensors", folder):
        whole, damaged = file.read_bytes(), file if model else tmp_path / file.name
        damaged.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
        with pytest.raises(Error, match="all zeros"):
            llamapy.load(model or damaged)


def test_a_llama2c_file_that_is_too_long(tmp_path):
    path = build_llama2c_model(tmp_path / "m.bin")
    whole = path.read_bytes()
    for excess, message in (12, "a fork's format"), (4 * 264 * 64, "must be negative"):
        path.write_bytes(whole + bytes(excess))
        with pytest.raises(Error, match=f"has {len(whole) + excess:,} bytes.*only {len(whole):,}.*{message}"):
            llamapy.load(path)


def test_groups_that_cross_rows_are_mentioned(tmp_path, notices):
    llamapy.load(build_llama2c_model(tmp_path / "m.bin", version=2))
    assert "runq.c would misread" in notices.text


def test_any_file_of_a_sharded_folder_finds_the_rest(tmp_path, tiny):
    folder = build_hf_model(tmp_path, shard_size="200KB")
    first, second, *_ = sorted(folder.glob("model-*"))
    (folder / "consolidated.00.pth").write_bytes(b"the other copy, which is never read")
    for name in folder, second, folder / "config.json":
        np.testing.assert_array_equal(llamapy.load(name).logits([1, 2]), llamapy.load(tiny).logits([1, 2]))
    with pytest.raises(Error, match="nor shards in the index"):
        llamapy.load(shutil.copy(first, folder / "finetuned.safetensors"))
    second.write_bytes(LFS)
    with pytest.raises(Error, match=f"{second.name}: .*Git LFS"):
        llamapy.load(first)
    second.unlink()
    with pytest.raises(Error, match=f"{second.name}.* not found"):
        llamapy.load(first)
    second.symlink_to("../blobs/gone")
    with pytest.raises(Error, match=f"{second.name}: this links to a file that is gone"):
        llamapy.load(folder)


def test_folders_that_are_no_whole_model(tmp_path, tiny_gguf):
    with pytest.raises(Error, match=r"no config\.json"):
        llamapy.load(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(Error, match=r"adapter_config.json: .*peft_type is missing"):
        llamapy.load(tmp_path)
    shutil.copy(tiny_gguf, tmp_path / "a.gguf")
    assert llamapy.load(tmp_path).config.dim == 72
    shutil.copy(tiny_gguf, tmp_path / "b.gguf")
    with pytest.raises(Error, match=r"several GGUF files.*a\.gguf, b\.gguf"):
        llamapy.load(tmp_path)


def test_tensors_beyond_the_model_s(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(6, "f")},
        folder / "model.safetensors",
    )
    assert llamapy.load(folder).config.dim == 72
    for extra, message in (
        (np.ones(6, "f"), "'score.weight' has no place"),
        (np.ones(6, "i"), "is I32; F32, F16"),
    ):
        save_file(tensors | {"score.weight": extra}, folder / "model.safetensors")
        with pytest.raises(Error, match=message):
            llamapy.load(folder)


def test_spare_embedding_rows_are_never_sampled(tmp_path):
    model = llamapy.load(build_hf_model(tmp_path, vocab_size=3000))
    assert model.logits([5]).argmax() >= model.tokenizer.vocab_size
    assert max(model.generate([5], 200, seed=1, ignore_eos=True).tokens) < model.tokenizer.vocab_size


def test_an_empty_prompt_needs_bos(folder):
    assert llamapy.load(folder).prompt_tokens("") == [0]
    edit_json(folder / "config.json", bos_token_id=None)
    with pytest.raises(Error, match="give a prompt"):
        llamapy.load(folder).generate("")
