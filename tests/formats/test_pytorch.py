"""Pickled checkpoints, and the scripts in `export/`."""

import argparse
import json
import os
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import LLAMA_3, ROOT, build_hf_model, build_llama_2, edit_json, random_tokens, reference_logits

import llamapy
from llamapy import Error

TOKENS = random_tokens(130)
SHAPE = {"dim": 72, "n_layers": 2, "n_heads": 6, "n_kv_heads": 2}
MODEL_ARGS = SHAPE | {"vocab_size": 300, "multiple_of": 172, "max_seq_len": 256, "dropout": 0.1}
RENAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{name}_proj": f"attention.w{name}" for name in "qkvo"},
    **{f"mlp.{name}_proj": f"feed_forward.w{i}" for i, name in enumerate(["gate", "down", "up"], 1)},
}


def meta_state(folder):
    """A Hugging Face model's weights as Meta and llama2.c have them."""
    state = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        if "q_proj" in key or "k_proj" in key:
            tensor = tensor.view(-1, 2, 6, 72).transpose(1, 2).reshape(-1, 72)
        for old, new in RENAMES.items():
            key = key.replace(old, new)
        state[key] = tensor
    return {"output.weight": state["tok_embeddings.weight"]} | state


def save_training_checkpoint(path, folder, prefix="", change=dict, **options):
    state = {prefix + key: tensor for key, tensor in change(meta_state(folder)).items()}
    optimizer = torch.optim.AdamW([torch.zeros(1)]).state_dict()
    extras = {"optimizer": optimizer, "iter_num": 9, "best_val_loss": torch.tensor(1.5), "config": {"a": "b"}}
    torch.save({"model": state, "model_args": MODEL_ARGS | {"hidden_dim": 172}} | extras, path, **options)
    shutil.copy(folder / "tokenizer.model", path.parent)
    return path


def save_meta(output, folder, count, embedding_axis=1, **params):
    output.mkdir()
    for index in range(count):
        shard = {"rope.freqs": torch.ones(6)}
        for key, tensor in meta_state(folder).items():
            axis = embedding_axis if "embed" in key else int(".wo." in key or ".w2." in key)
            shard[key] = tensor if tensor.ndim == 1 else tensor.chunk(count, axis)[index].clone()
        torch.save(shard, output / f"consolidated.{index:02}.pth")
    edit_json(output / "params.json", **SHAPE, vocab_size=-1, multiple_of=4, norm_eps=1e-5, **params)
    for tokenizer in folder.glob("tokenizer.*"):
        shutil.copy(tokenizer, output.parent)
    return output


def test_the_format_that_torch_cannot_load_safely_is_named(tmp_path, llama_2):
    path = save_training_checkpoint(tmp_path / "ckpt.pt", llama_2, _use_new_zipfile_serialization=False)
    with pytest.raises(llamapy.Error, match=r"before torch 1\.6.*save it again"):
        llamapy.load(path)


def script(name, *arguments):
    return subprocess.run(
        [sys.executable, ROOT / "export" / name, *arguments], capture_output=True, text=True
    )


@pytest.mark.parametrize(("prefix", "tied"), [("", False), ("_orig_mod.", True), ("", True)])
def test_a_training_checkpoint(tmp_path, prefix, tied):
    folder = build_llama_2(tmp_path / "hf", tie_word_embeddings=tied)
    path = save_training_checkpoint(tmp_path / "ckpt.pt", folder, prefix)
    model = llamapy.load(path)
    assert (model.config.tied_classifier, model.config.seq_len) == (tied, 256)
    np.testing.assert_allclose(model.logits(TOKENS), reference_logits(folder, TOKENS), atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda state: {k: v for k, v in state.items() if "1.ffn_norm" not in k},
            r"1\.ffn_norm\.weight is missing",
        ),
        (
            lambda state: {k: v for k, v in state.items() if k != "output.weight"},
            r"output\.weight is missing",
        ),
        (lambda state: state | {"layers.0.attention.wo.bias": torch.ones(72)}, r"wo\.bias' has no place"),
        (
            lambda state: state | {"norm.weight": torch.ones(73)},
            r"is \(73,\), but the config makes it \(72,\)",
        ),
        (lambda state: state | {"norm.weight": torch.ones(72).char()}, r"norm\.weight' is torch\.int8"),
        (lambda state: state | {"norm.weight": [1.0]}, "no dense tensor"),
        (lambda state: state | {"output.weight": torch.ones(1).expand(2**30, 72)}, "larger than the data"),
    ],
)
def test_a_state_dict_must_be_exactly_the_model_s(tmp_path, llama_2, change, message):
    with pytest.raises(Error, match=message):
        llamapy.load(save_training_checkpoint(tmp_path / "ckpt.pt", llama_2, change=change))


def test_a_pickle_s_code_never_runs(tmp_path, monkeypatch):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    for content, name in (Trap(), "mkdir"), (argparse.Namespace(), "argparse.Namespace"):
        torch.save({"model": {}, "model_args": content}, tmp_path / "ckpt.pt")
        with pytest.raises(Error, match=f"needs .*{name}, which could run code"):
            llamapy.load(tmp_path / "ckpt.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("count", [1, 2])
def test_llama_2_as_meta_ships_it(tmp_path, llama_2, count, monkeypatch):
    monkeypatch.setattr("llamapy.formats.checkpoint.CHUNK_WEIGHTS", 1)
    folder = save_meta(tmp_path / "7B", llama_2, count)
    for name in folder, folder / f"consolidated.0{count - 1}.pth":
        np.testing.assert_allclose(
            llamapy.load(name).logits(TOKENS), reference_logits(llama_2, TOKENS), atol=1e-3
        )


def test_llama_3_as_meta_ships_it(tmp_path):
    scaling = LLAMA_3 | {"original_max_position_embeddings": 8192}
    source = build_hf_model(
        tmp_path / "hf", rope_scaling=scaling, rms_norm_eps=1e-5, max_position_embeddings=131072
    )
    folder = save_meta(
        tmp_path / "original", source, 2, embedding_axis=0, rope_theta=500000.0, use_scaled_rope=True
    )
    (folder / "tokenizer.model").write_text(
        "IQ== 0\nIg== 1\n"
    )  # the tokenizer.json above it is the one to use
    model = llamapy.load(folder)
    assert model.config == llamapy.load(source).config
    np.testing.assert_allclose(model.logits(TOKENS), reference_logits(source, TOKENS), atol=1e-3)


@pytest.mark.parametrize("name", ["consolidated.00.pth", "consolidated.01.pth", "params.json"])
def test_a_missing_file_of_meta_s_is_named(tmp_path, llama_2, name):
    folder = save_meta(tmp_path / "13B", llama_2, 2)
    (folder / name).unlink()
    with pytest.raises(Error, match=name):
        llamapy.load(folder)


def test_an_unknown_setting_of_meta_s_is_refused(tmp_path, llama_2):
    with pytest.raises(Error, match="'moe' is not supported"):
        llamapy.load(save_meta(tmp_path / "8x7B", llama_2, 1, moe={"num_experts": 8}))


@pytest.mark.parametrize(("dtype", "count"), [("float32", 1), ("bfloat16", 3), ("float16", 1)])
def test_pytorch_model_bin(tmp_path, dtype, count):
    folder = build_hf_model(tmp_path, dtype, tie_word_embeddings=True)
    expected, state = llamapy.load(folder).logits(TOKENS), load_file(folder / "model.safetensors")
    state["lm_head.weight"] = state["model.embed_tokens.weight"]
    names = (
        [f"pytorch_model-0000{i + 1}-of-0000{count}.bin" for i in range(count)]
        if count > 1
        else ["pytorch_model.bin"]
    )
    files = {key: names[index % count] for index, key in enumerate(state)}
    for name in names:
        torch.save(
            {key: state[key].t().contiguous().t() for key in state if files[key] == name}, folder / name
        )
    if count > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()
    for source in folder, folder / names[-1]:
        model = llamapy.load(source)
        assert model.config.tied_classifier
        np.testing.assert_array_equal(model.logits(TOKENS), expected)


def test_the_pytorch_model_matches_transformers(llama_2):
    module = runpy.run_path(ROOT / "export/model.py")
    model = module["Transformer"](module["ModelArgs"](**MODEL_ARGS, hidden_dim=172))
    model.load_state_dict(meta_state(llama_2))
    logits = model(torch.tensor([TOKENS])).detach()[0]
    np.testing.assert_allclose(logits, reference_logits(llama_2, TOKENS), atol=1e-3)
    stories = module["Transformer"](module["ModelArgs"](64, 1, 8, 4, 512, multiple_of=4))
    assert stories.state_dict()["layers.0.feed_forward.w1.weight"].shape == (172, 64)


def test_the_export_script(tmp_path, llama_2):
    checkpoint, meta = (
        save_training_checkpoint(tmp_path / "ckpt.pt", llama_2),
        save_meta(tmp_path / "7B", llama_2, 2),
    )
    for arguments, start in [
        (["--checkpoint", checkpoint], b"LLAMAPY"),
        (["--meta-llama", meta, "--version", "2"], b"24ka\2"),
        (["--hf", llama_2, "--version", "0", "--dtype", "fp32"], b"\x48\0\0\0"),
    ]:
        result = script("export.py", tmp_path / "out/m.bin", *arguments, "--force")
        assert result.returncode == 0, result.stderr
        assert (tmp_path / "out/m.bin").read_bytes().startswith(start)
    assert (
        script("export.py", tmp_path / "hf", "--hf", llama_2, "--version", "-1", "--dtype", "fp16").returncode
        == 0
    )
    assert load_file(tmp_path / "hf/model.safetensors")["lm_head.weight"].dtype == torch.float16


@pytest.mark.parametrize("kind", ["checkpoint", "meta", "hf"])
def test_compare_shows_the_layer_that_differs(tmp_path, llama_2, kind):
    checkpoint = save_training_checkpoint(tmp_path / "ckpt.pt", llama_2)
    source = {"checkpoint": checkpoint, "meta": save_meta(tmp_path / "7B", llama_2, 2), "hf": llama_2}[kind]
    spoil = {"layers.1.ffn_norm.weight": torch.ones(72)}
    llamapy.export(
        save_training_checkpoint(tmp_path / "b.pt", llama_2, change=lambda s: s | spoil), tmp_path / "b.bin"
    )
    result = script("compare.py", source, tmp_path / "b.bin")
    errors = {line[:12].strip(): float(line.split()[-1]) for line in result.stdout.splitlines()[1:-1]}
    assert list(errors) == ["embedding", "layer 0", "layer 1", "logits"], result.stderr
    assert errors["embedding"] < errors["layer 0"] < 1e-5 < 0.01 < errors["layer 1"]
