"""From any source to any target that can hold it, and never at the cost of a file."""

import errno
import json
import shutil
import signal
import struct
import subprocess
import sys

import numpy as np
import pytest
import transformers
from support import FAMILIES, build_llama_2, edit_json, llamapy_command, mean_kl, prose, random_tokens

import llamapy
from llamapy import Error
from llamapy.formats.locate import open_checkpoint
from llamapy.formats.targets import TARGETS

TOKENS = random_tokens(40)


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("first", TARGETS)
@pytest.mark.parametrize("tied", [True, False])
def test_any_source_converts_to_any_target(tmp_path, first, tied):
    folder = build_llama_2(tmp_path / "original", tie_word_embeddings=tied)
    original, text = llamapy.load(folder), prose(120)
    llamapy.export(folder, tmp_path / "first/model", format=first)
    for second in TARGETS:
        llamapy.export(tmp_path / "first/model", tmp_path / second / "model", format=second)
        model = llamapy.load(tmp_path / second / "model")
        assert model.config == original.config
        assert model.prompt_tokens(text) == original.prompt_tokens(text)
        if "llama2c-v2" in (first, second):
            assert mean_kl(original.logits(TOKENS), model.logits(TOKENS)) < 1e-3
        else:
            np.testing.assert_array_equal(model.logits(TOKENS), original.logits(TOKENS))


def test_stories260k_byte_for_byte(tmp_path, data):
    llamapy.export(data / "stories260K.bin", tmp_path / "v1.bin", format="llama2c-v1")
    assert (tmp_path / "v1.bin").read_bytes() == (data / "stories260K_v1.bin").read_bytes()
    assert (tmp_path / "tokenizer.bin").read_bytes() == (data / "tok512.bin").read_bytes()

    llamapy.export(tmp_path / "v1.bin", tmp_path / "v0.bin", format="llama2c-v0")
    ours, theirs = (np.fromfile(path, "<f4") for path in (tmp_path / "v0.bin", data / "stories260K.bin"))
    assert ours[:-4096].tobytes() == theirs[:-4096].tobytes()
    np.testing.assert_allclose(ours[-4096:], theirs[-4096:], atol=1e-7)  # the RoPE tables are computed anew

    llamapy.export(tmp_path / "v1.bin", tmp_path / "v2.bin", format="llama2c-v2")
    content = (tmp_path / "v2.bin").read_bytes()
    assert (len(content), struct.unpack_from("<i", content, 37)) == (521_728, (4,))  # 4 divides 64 and 172


@pytest.mark.parametrize("format", ["bin", "gguf", "hf"])
def test_what_is_no_weight_survives(tmp_path, tiny_llama2c, llama_2, format):
    llamapy.export(tiny_llama2c, tmp_path / "a", format=format)
    stories = open_checkpoint(tmp_path / "a")
    assert (stories.stop_ids, stories.metadata["origin"]) == ([1, 2], "llama2.c")

    folder = shutil.copytree(llama_2, tmp_path / "source")
    templates = [{"name": "default", "template": "{{ é }}"}, {"name": "tool_use", "template": "{{ b }}"}]
    edit_json(folder / "tokenizer_config.json", chat_template=templates, add_bos_token=False)
    edit_json(folder / "generation_config.json", eos_token_id=[2, 5, 6, 7, 8], temperature=0.6)
    llamapy.export(folder, tmp_path / "b", format=format)
    converted, source = open_checkpoint(tmp_path / "b"), open_checkpoint(folder)
    converted.metadata.pop("general", None)  # GGUF gets a name
    assert (converted.metadata, converted.stop_ids) == (source.metadata, [2, 5, 6, 7, 8])
    assert not converted.tokenizer.adds_bos


def test_transformers_reads_the_tokenizer_that_we_write(tmp_path, llama_2, tiny_gguf):
    for index, source in enumerate([llama_2, tiny_gguf]):
        llamapy.export(source, tmp_path / str(index), format="hf")
        theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / str(index))
        assert theirs.encode(prose(120)) == llamapy.load(source).prompt_tokens(prose(120))
        assert theirs.eos_token == "</s>"


@pytest.mark.parametrize(
    ("settings", "lost"),
    [
        ({"rope_theta": 5e5}, "the RoPE base 500000"),
        (FAMILIES["linear"], "RoPE scaling"),
        ({"rms_norm_eps": 1e-6}, "the norm epsilon 1e-06"),
        ({"head_dim": 16}, "the head size 16"),
        (FAMILIES["qwen2"], "the q, k and v biases"),
        (FAMILIES["qwen3"] | {"head_dim": 12}, "the q and k norms"),
        (FAMILIES["mistral"], "the sliding window"),
        ({"eos_token_id": 9}, "the special token ids"),
        ({"vocab_size": 310}, "embedding rows that have no token"),
    ],
)
def test_llama2c_s_format_refuses_to_lose_anything(tmp_path, settings, lost):
    folder = build_llama_2(tmp_path / "source", **settings)
    with pytest.raises(Error, match=f"cannot hold {lost}. Use --format bin"):
        llamapy.export(folder, tmp_path / "out/m.bin", format="llama2c-v0")
    assert not (tmp_path / "out").exists()


def test_other_losses_are_refused(tmp_path, tiny):
    folder = shutil.copytree(tiny, tmp_path / "source")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(Error, match="the chat template; a byte-level tokenizer"):
        llamapy.export(folder, tmp_path / "m.bin", format="llama2c-v1")
    edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(Error, match="GGUF cannot hold the tokenizer's normaliser Lowercase"):
        llamapy.export(folder, tmp_path / "m.gguf")
    edit_json(folder / "tokenizer.json", normalizer=None, pre_tokenizer={"type": "Whitespace"})
    with pytest.raises(Error, match="GGUF cannot hold the tokenizer's way of splitting"):
        llamapy.export(folder, tmp_path / "m.gguf")
    for format, dtype in ("hf", "q8_0"), ("llama2c-v0", "f16"), ("llama2c-v2", "q4_0"), ("bin", "q3_k"):
        with pytest.raises(Error, match=f"cannot have the dtype '{dtype}'"):
            llamapy.export(folder, tmp_path / "m", dtype, format=format)


@pytest.mark.parametrize("format", TARGETS)
def test_a_failed_export_leaves_everything_as_it_was(tmp_path, llama_2, tiny_llama2c, format, monkeypatch):
    llamapy.export(tiny_llama2c, tmp_path / "old/m", format=format)
    before = tree(tmp_path)

    def interrupt(task, done, total):
        if done == total:
            raise KeyboardInterrupt

    def disk_full(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    llamapy.export(tiny_llama2c, tmp_path / "old/m", format=format)  # the same content needs no --force
    with pytest.raises(Error, match="--force"):
        llamapy.export(llama_2, tmp_path / "old/m", format=format)
    with pytest.raises(Error, match="this is the source"):
        llamapy.export(tmp_path / "old/m", tmp_path / "old/m", format=format, force=True)
    for output in tmp_path / "old/m", tmp_path / "new/folder/m":
        with pytest.raises(KeyboardInterrupt):
            llamapy.export(llama_2, output, format=format, force=True, progress=interrupt)
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(Error, match="No space left"):
        llamapy.export(llama_2, tmp_path / "old/m", format=format, force=True)
    assert tree(tmp_path) == before


def test_files_beside_the_output_are_safe_too(tmp_path, llama_2):
    for name in "tokenizer.bin", "chat_template.jinja":
        (tmp_path / name).write_bytes(b"another model's")
    before = tree(tmp_path)
    with pytest.raises(Error, match=r"tokenizer\.bin: a different file.*--force"):
        llamapy.export(llama_2, tmp_path / "m.bin", format="llama2c-v0")
    with pytest.raises(Error, match="choose another name"):
        llamapy.export(llama_2, tmp_path / "tokenizer.bin", format="llama2c-v0", force=True)
    with pytest.raises(Error, match=r"chat_template\.jinja here belongs to another model"):
        llamapy.export(llama_2, tmp_path, format="hf", force=True)
    assert tree(tmp_path) == before


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_leaves_no_file(tmp_path, tiny, name):
    program = f"""
import os, signal, sys
from llamapy.cli import main
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)
os.fsync = lambda file: signal.raise_signal(signal.{name})
sys.exit(main())
"""
    result = subprocess.run(
        [sys.executable, "-c", program, "export", tiny, tmp_path / "m.gguf"], capture_output=True
    )
    assert (result.returncode, result.stderr, tree(tmp_path)) == (128 + getattr(signal, name), b"", {})


def test_the_sizes_are_reported(tmp_path, llama_2):
    arguments = "export", llama_2, tmp_path / "m.bin", "--format", "llama2c-v2"
    report = json.loads(llamapy_command(*arguments, "--json").stdout)
    assert report["files"] == {str(path): path.stat().st_size for path in tmp_path.iterdir()}
    assert report["source_bytes"] == (llama_2 / "model.safetensors").stat().st_size
    assert len(llamapy_command(*arguments).stdout.splitlines()) == 3
