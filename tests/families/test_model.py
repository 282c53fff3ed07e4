"""The forward pass against `transformers`, and against itself however the work is cut."""

import json
import random

import numpy as np
import pytest
from support import FAMILIES, build_hf_model, edit_json, in_pieces, mean_kl, random_tokens, reference_logits

import llamapy
from llamapy.formats.targets import DTYPES
from llamapy.graph.rope_scaling import LLAMA3_TURNS, RopeScaling
from llamapy.model import RopeConfig


def load_as(source, dtype, folder, **options):
    llamapy.export(source, folder / f"{dtype}.bin", dtype)
    return llamapy.load(folder / f"{dtype}.bin", **options)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tie_word_embeddings": True},
        {"head_dim": 40, "num_key_value_heads": 6, "rms_norm_eps": 0.01},
        {"dtype": "float32", "shard_size": "100KB", "num_key_value_heads": 1},
    ],
    ids=str,
)
def test_random_models_match_transformers(tmp_path, settings):
    folder, tokens = build_hf_model(tmp_path, **settings), random_tokens(300)
    logits = llamapy.load(folder).logits(tokens)
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, reference_logits(folder, tokens), atol=1e-3)
    np.testing.assert_array_equal(load_as(folder, None, tmp_path).logits(tokens), logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers_from_every_format(tmp_path, family):
    folder, tokens = build_hf_model(tmp_path / "source", **FAMILIES[family]), random_tokens(300)
    reference = reference_logits(folder, tokens)
    llamapy.export(folder, tmp_path / "m.bin")
    llamapy.export(tmp_path / "m.bin", tmp_path / "m.gguf")
    for source in folder, tmp_path / "m.bin", tmp_path / "m.gguf":
        np.testing.assert_allclose(llamapy.load(source).logits(tokens), reference, atol=1e-3, rtol=0)

    if "unusual" in family:  # GGUF has these only as a table, which transformers cannot take
        with pytest.raises(llamapy.Error, match="cannot hold this RoPE scaling"):
            llamapy.export(tmp_path / "m.gguf", tmp_path / "back", format="hf")
    llamapy.export(tmp_path / ("m.bin" if "unusual" in family else "m.gguf"), tmp_path / "back", format="hf")
    np.testing.assert_allclose(reference_logits(tmp_path / "back", tokens), reference, atol=1e-3, rtol=0)
    np.testing.assert_allclose(llamapy.load(tmp_path / "back").logits(tokens), reference, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["llama", "linear", "llama3", "yarn"])
def test_rope_is_found_where_transformers_4_puts_it(tmp_path, family):
    folder = build_hf_model(tmp_path, **FAMILIES[family])
    expected, config = llamapy.load(folder).config, json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    rope["type"] = rope.pop("rope_type")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": None if family == "llama" else rope}
    (folder / "config.json").write_text("\ufeff" + json.dumps(config, indent=1), newline="\r\n")
    assert llamapy.load(folder).config == expected
    assert expected.rope_theta == 500000


@pytest.mark.parametrize("head_size", [8, 12, 64, 128])
@pytest.mark.parametrize(("factor", "length"), [(8.0, 8192), (32.0, 8192), (8.0, 32), (4.0, 100)])
def test_llama_3_s_rule_is_recovered_from_gguf_s_table(head_size, factor, length):
    rope = 5e5, RopeConfig(5e5, head_size).unscaled()
    divisors = RopeScaling("llama3", factor, length, *LLAMA3_TURNS).divisors(*rope)
    recovered = RopeScaling("table", table=tuple(divisors.astype(np.float32).tolist())).as_rule(*rope)
    assert (recovered.kind, recovered.factor) == ("llama3", factor)
    np.testing.assert_allclose(recovered.divisors(*rope), divisors, rtol=1e-6)


def test_qwen_s_window_counts_only_when_it_is_turned_on(tmp_path):
    folder = build_hf_model(tmp_path, family="Qwen2")
    edit_json(
        folder / "config.json",
        sliding_window=16,
        use_sliding_window=False,
        max_window_layers=0,
        layer_types=None,
    )
    assert llamapy.load(folder).config.sliding_window is None


@pytest.mark.parametrize(
    ("dtype", "limit"), [("f32", 1e-8), ("f16", 1e-4), ("bf16", 1e-3), ("q8_0", 0.01), ("q4_0", 0.3)]
)
def test_every_format_is_near_transformers(instruction_set, tmp_path, tiny, dtype, limit):
    tokens = random_tokens(300)
    assert mean_kl(reference_logits(tiny, tokens), load_as(tiny, dtype, tmp_path).logits(tokens)) < limit


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_same_bits_however_the_work_is_cut(instruction_set, tmp_path, tiny, dtype):
    tokens, rng = random_tokens(600), random.Random(0)
    whole = load_as(tiny, dtype, tmp_path, threads=1).logits(tokens)
    for threads in (1, 2, 3):
        with llamapy.load(tmp_path / f"{dtype}.bin", threads=threads) as model:
            np.testing.assert_array_equal(model.logits(tokens), whole)
            np.testing.assert_array_equal(in_pieces(model, tokens, iter(lambda: 1, 0)), whole)
            sizes = iter(lambda: rng.choice([2, 3, 7, 33, 130]), 0)
            np.testing.assert_array_equal(in_pieces(model, tokens, sizes, random_tokens(600, seed=1)), whole)


def test_far_more_threads_than_cores(tiny):
    one, many = (llamapy.load(tiny, threads=threads) for threads in (1, 16))
    options = {"max_tokens": 400, "seed": 1, "ignore_eos": True}
    assert many.generate(["a", "b"], **options) == one.generate(["a", "b"], **options)


@pytest.fixture(scope="module")
def smollm_reference(smollm, data):
    text = (data / "wiki.test.raw").read_text(encoding="utf-8")
    tokens = llamapy.load(smollm).tokenizer.encode(text[:5000])[:600]
    assert len(tokens) == 600
    return tokens, reference_logits(smollm, tokens)


def test_smollm_in_f32(tmp_path, smollm, smollm_reference):
    tokens, reference = smollm_reference
    assert np.abs(load_as(smollm, "f32", tmp_path).logits(tokens) - reference).max() < 2e-3


@pytest.mark.parametrize("dtype", ["bf16", "q8_0"])
def test_smollm_in_narrow_formats(tmp_path, smollm, smollm_reference, dtype):
    tokens, reference = smollm_reference
    logits = load_as(smollm, dtype, tmp_path, threads=1).logits(tokens)
    assert mean_kl(reference, logits) < 0.01
    for threads, size in (2, 1), (3, 77):
        model = llamapy.load(tmp_path / f"{dtype}.bin", threads=threads)
        np.testing.assert_array_equal(in_pieces(model, tokens[:300], iter([size] * 300)), logits[:300])
