"""The forms in which the later families' checkpoints really come, and the settings that are easy to miss."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from support import (
    FAMILIES,
    PHI_4,
    QWEN3_MOE,
    build_hf_model,
    edit_gguf,
    edit_json,
    mean_kl,
    random_tokens,
    reference_logits,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import llamapy
from llamapy import Error
from llamapy.quant.formats import MXFP4

TOKENS = random_tokens(200)


def assert_matches(source, expected, **options):
    np.testing.assert_allclose(
        llamapy.load(source, **options).logits(TOKENS[: len(expected)]), expected, 0, 1e-3
    )


@pytest.mark.parametrize(
    ("settings", "lost"),
    [
        (
            QWEN3_MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
            "dense layers",
        ),
        (FAMILIES["smollm3"] | {"no_rope_layers": [0, 1, 1, 0, 1]}, "other than every fourth"),
        (FAMILIES["gemma3"] | {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar of 7"),
        (FAMILIES["gpt-oss"] | {"layer_types": ["full_attention", "sliding_attention"]}, "no regular order"),
    ],
)
def test_settings_that_gguf_cannot_hold(tmp_path, settings, lost):
    expected = reference_logits(folder := build_hf_model(tmp_path / "hf", **settings), TOKENS)
    llamapy.export(folder, tmp_path / "m.bin")
    llamapy.export(tmp_path / "m.bin", tmp_path / "back", format="hf")
    assert_matches(tmp_path / "m.bin", expected)
    np.testing.assert_allclose(reference_logits(tmp_path / "back", TOKENS), expected, 0, 1e-3)
    with pytest.raises(Error, match=f"GGUF cannot hold .*{lost}"):
        llamapy.export(folder, tmp_path / "m.gguf")


@pytest.mark.parametrize("kind", ["longrope", "su"])
def test_longrope_has_its_long_table_only_in_a_long_context(tmp_path, notices, kind):
    folder = build_hf_model(tmp_path / "hf", **PHI_4, original_max_position_embeddings=100)
    short, long = reference_logits(folder, TOKENS[:100]), reference_logits(folder, TOKENS)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    older = {"type": kind, "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}
    edit_json(
        folder / "config.json",
        rope_parameters=None,
        rope_scaling=older,
        rope_theta=5e5,
        partial_rotary_factor=0.5,
    )
    llamapy.export(folder, tmp_path / "m.gguf")
    for source in folder, tmp_path / "m.gguf":
        assert_matches(source, short)
        assert_matches(source, long, context=101 + 99)
        assert llamapy.load(source).fingerprint != llamapy.load(source, context=101).fingerprint
    assert "the context is 100 tokens; --context gives up to 700" in notices.text


def test_phi_s_own_code_is_not_needed(tmp_path):
    expected = reference_logits(folder := build_hf_model(tmp_path, **FAMILIES["phi3"]), TOKENS)
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"})
    assert_matches(folder, expected)


def test_mistral_with_full_layers_is_ministral(tmp_path):
    expected = reference_logits(folder := build_hf_model(tmp_path, **FAMILIES["ministral"]), TOKENS)
    edit_json(folder / "config.json", model_type="mistral")
    assert_matches(folder, expected)


def test_gemma_3_as_transformers_4_wrote_it(tmp_path):
    expected = reference_logits(folder := build_hf_model(tmp_path, **FAMILIES["gemma3"]), TOKENS)
    older = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "sliding_window_pattern": 2}
    edit_json(folder / "config.json", rope_parameters=None, layer_types=None, **older)
    assert_matches(folder, expected)


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize(
    ("wrapper", "family", "vision"),
    [
        ("Gemma3", "gemma3", {"image_size": 28, "patch_size": 14}),
        ("Mistral3", "ministral3", {"head_dim": 8}),
        ("Gemma4", "gemma4 e", {"num_key_value_heads": 2, "head_dim": 8, "use_clipped_linears": True}),
    ],
)
def test_a_multimodal_checkpoint_opens_as_its_text_model(
    tmp_path, notices, wrapper, family, vision, original_names
):
    folder = build_hf_model(tmp_path, **FAMILIES[family])
    text = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected, tied = reference_logits(folder, TOKENS), text.config.tie_word_embeddings
    parts = {"text_config": text.config, "vision_config": VISION | vision, "tie_word_embeddings": tied}
    whole = getattr(transformers, f"{wrapper}ForConditionalGeneration")(
        getattr(transformers, f"{wrapper}Config")(**parts)
    )
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(folder, save_original_format=original_names)
    assert_matches(folder, expected)
    assert notices.text.count("opens its text model") == 1


def test_gemma_4_unified(tmp_path):
    settings = FAMILIES["gemma4"] | {"family": "Gemma4UnifiedText"}
    expected = reference_logits(folder := build_hf_model(tmp_path, **settings), TOKENS)
    assert_matches(folder, expected)


@pytest.mark.parametrize("family", ["mixtral", "qwen3 moe", "granite moe"])
def test_experts_as_transformers_5_holds_them(tmp_path, family):
    expected = reference_logits(folder := build_hf_model(tmp_path, **FAMILIES[family]), TOKENS)
    transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(
        folder, save_original_format=False
    )
    assert any(key.endswith("gate_up_proj") for key in load_file(folder / "model.safetensors"))
    assert_matches(folder, expected)


def test_gemma_4_s_gguf_as_llama_cpp_s_converter_writes_it(tmp_path):
    """With gate and up in one tensor, and with weights that a layer which shares a cache never reads."""

    def as_converted(tensors):
        for index in range(5):
            (gate, kind), (up, _) = (tensors.pop(f"blk.{index}.ffn_{x}_exps.weight") for x in ("gate", "up"))
            tensors[f"blk.{index}.ffn_gate_up_exps.weight"] = np.concatenate([gate, up], axis=1), kind
        return tensors | {
            f"blk.4.{x}.weight": tensors[f"blk.2.{x}.weight"] for x in ("attn_k", "attn_k_norm")
        }

    folder = build_hf_model(tmp_path / "hf", **FAMILIES["gemma4 moe"] | FAMILIES["gemma4 e"])
    llamapy.export(folder, tmp_path / "m.gguf")
    theirs = edit_gguf(tmp_path / "m.gguf", tmp_path / "theirs.gguf", tensors=as_converted)
    assert_matches(theirs, reference_logits(folder, TOKENS))


def test_mxfp4_stays_at_its_width_and_leaves_exactly(tmp_path):
    settings = FAMILIES["gpt-oss"] | {"hidden_size": 96, "intermediate_size": 64, "initializer_range": 0.1}
    folder, rng = build_hf_model(tmp_path / "floats", **settings), np.random.default_rng(0)
    floats = load_file(folder / "model.safetensors")
    packed = dict(floats)
    for key in [key for key in floats if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed.pop(key).shape
        blocks = packed[f"{key}_blocks"] = rng.integers(
            256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8
        )
        scales = packed[f"{key}_scales"] = rng.integers(120, 123, blocks.shape[:3], dtype=np.uint8)
        floats[key] = convert_moe_packed_tensors(
            *map(torch.tensor, (blocks, scales)), dtype=torch.float32
        ).numpy()
    save_file(floats, folder / "model.safetensors", {"format": "pt"})
    expected, source = reference_logits(folder, TOKENS), shutil.copytree(folder, tmp_path / "packed")
    save_file(packed, source / "model.safetensors")
    edit_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})

    llamapy.export(source, tmp_path / "m.gguf")
    llamapy.export(tmp_path / "m.gguf", tmp_path / "m.bin")
    llamapy.export(tmp_path / "m.bin", tmp_path / "back", format="hf")
    np.testing.assert_allclose(reference_logits(tmp_path / "back", TOKENS), expected, 0, 1e-3)
    assert_matches(tmp_path / "m.bin", expected, device="numpy")
    for quantize in None, "q8_0":
        model = llamapy.load(source, quantize=quantize)
        weight = model.weights.layers[0].expert_w2
        assert (weight.format, len(weight.data)) == (MXFP4, 5 * 96 * 64 * 17 // 32)
        assert mean_kl(expected, model.logits(TOKENS)) < 0.01


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("mixtral", {"num_experts_per_tok": 6}, "cannot choose 6 of 5"),
        ("mixtral", {"num_local_experts": 2**30}, "the config makes it"),
        ("granite", {"attention_bias": True}, "attention_bias"),
        ("granite", {"logits_scaling": 0}, "logits_scaling is 0"),
        ("gemma3", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma3", {"use_bidirectional_attention": True}, "does not generate text"),
        ("gemma3", {"layer_types": ["sliding_attention"]}, "kinds of 1 layers"),
        ("gemma3", {"layer_types": None, "num_hidden_layers": 2**30}, "the number of layers"),
        ("gemma4", {"num_kv_shared_layers": 1}, "no earlier layer of its kind"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 9}}}, "per_layer_config"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.25}}, "RoPE cannot turn 3"),
        ("ministral3", {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(tmp_path, family, settings, cause):
    edit_json(build_hf_model(tmp_path, **FAMILIES[family]) / "config.json", **settings)
    with pytest.raises(Error, match=cause):
        llamapy.load(tmp_path)


def test_a_session_belongs_to_its_family_s_settings_too(tmp_path):
    folder = build_hf_model(tmp_path / "hf", **FAMILIES["granite"])
    llamapy.load(folder).save_session(tmp_path / "s", TOKENS)
    edit_json(folder / "config.json", residual_multiplier=0.5)
    with pytest.raises(Error, match="another model"):
        llamapy.load(folder).load_session(tmp_path / "s")


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gemma3", {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 27}),
        ("smollm3", {"smollm3.attention.rope_pattern": [True, True, True, False, True]}),
    ],
)
def test_keys_that_other_converters_write(tmp_path, family, keys):
    llamapy.export(folder := build_hf_model(tmp_path / "hf", **FAMILIES[family]), tmp_path / "m.gguf")
    assert_matches(
        edit_gguf(tmp_path / "m.gguf", tmp_path / "theirs.gguf", keys), reference_logits(folder, TOKENS)
    )
