"""Models as people change them: added tokens, a longer context, other defaults."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
import transformers
from safetensors.numpy import load_file, save_file
from support import (
    TEMPLATE,
    YARN,
    add_tokens,
    build_hf_model,
    build_tuned_llama_2,
    edit_gguf,
    edit_json,
    prose,
    random_tokens,
    reference_logits,
)

import llamapy
from llamapy.formats.locate import open_tokenizer

TEXTS = ["<|turn|>the dog<|turn|> the", " a zyx, zyx dog", "zyx", "the dog</s>over"]


@pytest.mark.parametrize("style", ["first", "always", "normalizer"])
def test_added_tokens_get_the_same_ids_from_gguf(tmp_path, style):
    folder = build_tuned_llama_2(tmp_path / "m", style)
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    llamapy.export(folder, tmp_path / "m.gguf")
    llamapy.export(tmp_path / "m.gguf", tmp_path / "m.bin")
    for tokenizer in map(open_tokenizer, [tmp_path / "m.gguf", tmp_path / "m.bin"]):
        for text in TEXTS:
            assert tokenizer.encode(text) == reference.encode(text, add_special_tokens=False).ids


def test_tokenizer_model_with_added_tokens_follows_the_legacy_setting(tmp_path):
    folder = build_tuned_llama_2(tmp_path, "first")
    (folder / "tokenizer.json").unlink()
    added = {300: {"content": "<|turn|>", "special": True}, 301: {"content": "zyx", "special": False}}
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="LlamaTokenizer",
        added_tokens_decoder=added,
        legacy=False,
    )
    reference, tokenizer = transformers.AutoTokenizer.from_pretrained(folder), open_tokenizer(folder)
    assert tokenizer.prefix == [1]
    for text in TEXTS:
        assert tokenizer.encode(text) == reference.encode(text, add_special_tokens=False)


def test_gguf_merges_stand_in_for_equal_scores(tmp_path, wide_gguf):
    llamapy.export(wide_gguf, tmp_path / "hf", format="hf")
    merges = json.loads((tmp_path / "hf" / "tokenizer.json").read_text(encoding="utf-8"))["model"]["merges"]
    keys = {"tokenizer.ggml.scores": [0.0] * 300, "tokenizer.ggml.merges": list(map(" ".join, merges))}
    edited, text = edit_gguf(wide_gguf, tmp_path / "m.gguf", keys), prose(300)
    assert open_tokenizer(edited).encode(text) == open_tokenizer(wide_gguf).encode(text)


@pytest.mark.parametrize("kind", ["tokenizer.json", "tokenizer.model"])
def test_a_pad_token_needs_no_row_unless_prompts_have_it(tmp_path, llama_2, kind):
    folder, plain = tmp_path / "m", llamapy.load(llama_2)
    if kind == "tokenizer.json":
        llamapy.export(llama_2, folder, format="hf")
        add_tokens(folder, special=["<pad>"])
    else:
        edit_json(shutil.copytree(llama_2, folder) / "added_tokens.json", **{"<pad>": 300})
    edit_json(folder / "tokenizer_config.json", pad_token="<pad>")
    llamapy.export(folder, tmp_path / "m.gguf")
    for model in map(llamapy.load, [folder, tmp_path / "m.gguf"]):
        assert model.generate("the <pad>", 9, 0) == plain.generate("the <pad>", 9, 0)
    (folder / "chat_template.jinja").write_text("<pad>" + TEMPLATE)
    with pytest.raises(llamapy.Error, match="need '<pad>', but the embedding has no row"):
        llamapy.load(folder)


def test_yarn_stretches_the_context_and_its_unread_keys_change_nothing(tmp_path):
    folder, tokens = build_hf_model(tmp_path / "m", max_position_embeddings=175), random_tokens(400)
    edit_json(folder / "config.json", rope_parameters=YARN | {"rope_theta": 5e5, "attn_factor": 0.88})
    llamapy.export(folder, tmp_path / "m.gguf")
    keys = {"llama.context_length": 175, "llama.rope.scaling.yarn_attn_factor": 0.88}
    for model in map(llamapy.load, [folder, edit_gguf(tmp_path / "m.gguf", tmp_path / "old.gguf", keys)]):
        assert model.context == 700
        np.testing.assert_allclose(model.logits(tokens), reference_logits(folder, tokens), atol=1e-3)


def test_a_gguf_s_sampling_keys_are_a_chat_s_defaults(tmp_path, tiny_gguf):
    given = {"temp": 1.7, "top_k": 5, "top_p": 0.8, "min_p": 0.05, "penalty_repeat": 1.3}
    keys = {f"general.sampling.{key}": value for key, value in given.items()} | {
        "tokenizer.chat_template": TEMPLATE
    }
    model, messages = (
        llamapy.load(edit_gguf(tiny_gguf, tmp_path / "m.gguf", keys)),
        [{"role": "user", "content": "a"}],
    )
    options = {"temperature": 1.7, "top_k": 5, "top_p": 0.8, "min_p": 0.05, "repeat_penalty": 1.3}
    assert model.chat(messages, 60, seed=1) == model.generate(
        model.chat_tokens(messages), 60, seed=1, **options
    )


def test_values_too_large_for_the_cache_are_an_error_that_f32_avoids(tmp_path, tiny):
    folder = shutil.copytree(tiny, tmp_path / "m")
    weights = load_file(folder / "model.safetensors")
    for name, factor in ("v", 2.0**17), ("o", 2.0**-17):
        weights[f"model.layers.0.self_attn.{name}_proj.weight"] *= factor
    save_file(weights, folder / "model.safetensors")
    assert llamapy.load(folder).generate("a", 9, 0) == llamapy.load(tiny).generate("a", 9, 0)
    with pytest.raises(llamapy.Error, match=r"exceed 16 bits.*--dtype f32"):
        llamapy.load(folder, quantize="q8_0").generate("a", 9, 0)
