"""Folders with FP8 weights, and those that are quantised in other ways."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import FAMILIES, build_hf_model, edit_json, random_tokens, reference_logits
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import llamapy
from llamapy.formats.locate import open_checkpoint

FLOAT8 = {"type": "float", "num_bits": 8, "symmetric": True}
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def compressed(format="float-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": FLOAT8 | weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def quantise(folder, block, suffix, dtype=E4M3, exponents=False):
    """Returns the folder's weights in FP8, and leaves in it what transformers decodes from those."""
    weights, stored = load_file(folder / "model.safetensors"), {}
    for key, weight in weights.items():
        stored[key] = weight
        if "proj" in key and weight.ndim > 1 and "bias" not in key:
            *experts, rows, columns = weight.shape
            height, width = block[0] or rows, block[1] or columns
            whole = torch.nn.functional.pad(weight.float(), [0, -columns % width, 0, -rows % height])
            cells = whole.reshape(*experts, -1, height, whole.shape[-1] // width, width)
            powers = (cells.abs().amax((-3, -1)) / 448).log2()
            scales = powers.ceil().exp2() if exponents else powers.exp2()
            codes = (cells / scales[..., None, :, None]).reshape(whole.shape).to(dtype)
            scales = (powers.ceil() + 127).to(torch.uint8) if exponents else scales
            decoded = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
            weights[key], stored[key] = (x[..., :rows, :columns].contiguous() for x in (decoded, codes))
            stored[key + suffix] = scales.squeeze() if scales.numel() == 1 else scales
            stored[key.removesuffix("weight") + "input_scale"] = torch.tensor(1.0) if not experts else None
    save_file(weights, folder / "model.safetensors")
    return {key: x for key, x in stored.items() if x is not None}


def store(folder, weights, method):
    save_file(weights, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=method)


BLOCKS = {"quant_method": "fp8", "weight_block_size": [32, 48]}
CASES = {
    "tensor": ("ministral3", {"quant_method": "fp8", "weight_block_size": None}, (0, 0), "_scale_inv"),
    "blocks": ("qwen3 moe", BLOCKS, (32, 48), "_scale_inv"),
    "fused experts": ("gemma4 moe", BLOCKS, (32, 48), "_scale_inv"),
    "exponents": ("llama", BLOCKS, (32, 48), "_scale_inv", E4M3, True),
    "fbgemm": ("llama", {"quant_method": "fbgemm_fp8"}, (1, 0), "_scale"),
    "channels": ("phi3", compressed(strategy="channel"), (1, 0), "_scale"),
    "groups": ("llama", compressed(strategy="group", group_size=4), (1, 4), "_scale"),
    "compressed blocks": ("llama", compressed(block_structure=[48, 32]), (48, 32), "_scale", E5M2),
}


@pytest.mark.parametrize("case", CASES)
def test_the_logits_are_those_of_the_decoded_weights(tmp_path, monkeypatch, case):
    monkeypatch.setattr("llamapy.formats.checkpoint.CHUNK_WEIGHTS", 1)
    (family, method, *layout), tokens = CASES[case], random_tokens(20)
    weights = quantise(build_hf_model(tmp_path, **FAMILIES[family]), *layout)
    expected = reference_logits(tmp_path, tokens)
    store(tmp_path, weights, method)
    np.testing.assert_allclose(llamapy.load(tmp_path).logits(tokens), expected, atol=1e-3)


def test_it_runs_in_the_model_s_own_type_and_exports_exactly(tmp_path):
    folder, tokens = build_hf_model(tmp_path / "m", "bfloat16"), random_tokens(20)
    weights, expected = quantise(folder, (1, 0), "_scale"), reference_logits(folder, tokens)
    decoded = load_file(folder / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    store(folder, weights, {"quant_method": "fbgemm_fp8"})
    llamapy.export(folder, tmp_path / "bf16.bin")
    stored = open_checkpoint(tmp_path / "bf16.bin").tensors["layers.0.w3"].array()
    np.testing.assert_array_equal(stored, decoded.bfloat16().float())
    llamapy.export(folder, tmp_path / "f32.bin", "f32")
    np.testing.assert_allclose(llamapy.load(tmp_path / "f32.bin").logits(tokens), expected, atol=1e-3)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        (f"{UP}.weight_scale", None, "no matrix with a scale"),
        (f"{UP}.weight_scale", torch.ones(7, 1), "do not cover"),
        (f"{UP}.weight_scale", torch.ones(2, 172, 1), "do not cover"),
        (f"{UP}.weight_scale", torch.tensor(torch.nan), "NaN"),
        (f"{UP}.qweight", torch.ones(2, dtype=torch.int32), "GPTQ or AWQ"),
    ],
)
def test_tensors_that_cannot_be_decoded_are_refused(tmp_path, key, value, cause):
    weights = quantise(build_hf_model(tmp_path, "bfloat16"), (1, 0), "_scale") | {key: value}
    store(tmp_path, {name: x for name, x in weights.items() if x is not None}, compressed())
    with pytest.raises(llamapy.Error, match=cause):
        llamapy.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
        ({"quantization_config": {"bits": 4}, "quantization": {"bits": 4}}, "MLX"),
        (
            {"quantization_config": compressed("pack-quantized", type="int", num_bits=4)},
            "pack-quantized int4",
        ),
        ({"quantization_config": compressed("nvfp4-pack-quantized", num_bits=4)}, "nvfp4"),
        ({"compression_config": compressed(symmetric=False)}, "zero points"),
        ({"quantization_config": compressed() | {"sparsity_config": {"format": "sparse-24"}}}, "sparse-24"),
        ({"quantization_config": compressed() | {"transform_config": {"a": 1}}}, "transform_config"),
    ],
)
def test_other_ways_are_refused_by_name(tmp_path, settings, name):
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(llamapy.Error, match=f"{name}.* not supported"):
        llamapy.load(tmp_path)
