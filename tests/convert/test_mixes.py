"""Writing the K and IQ4 formats: the rounding against its definition, and the mixes, names and labels."""

import gguf
import numpy as np
import pytest
from support import FAMILIES, build_hf_model, edit_gguf, llamapy_command, mean_kl, normal, random_tokens

import llamapy
from llamapy import Error
from llamapy.cli import arguments
from llamapy.convert.rounding import EMPHASIS, round_rows, trial_count
from llamapy.formats.gguf import header
from llamapy.formats.locate import open_checkpoint
from llamapy.quant import recipes
from llamapy.quant.reference import rounded_by_trials
from llamapy.quant.scales import SEARCHES

every_format = pytest.mark.parametrize("format", SEARCHES, ids=lambda format: format.name)
TOKENS = random_tokens(40)


def formats_in(path):
    return {name: tensor.format.name for name, tensor in open_checkpoint(path).tensors.items()}


@every_format
def test_rounding_is_as_defined_and_as_the_package_reads_it(instruction_set, format):
    weights = normal(37, 512) * np.exp(normal(37, 1) - 2) * np.exp(normal(1, 512) / 2)
    weights[0], weights[1], weights[2] = 0, abs(weights[1]), -abs(weights[2])
    written = gguf.dequantize(round_rows(weights, format), gguf.GGMLQuantizationType(format.number))
    defined = rounded_by_trials(weights, format, trial_count(format), EMPHASIS)
    assert np.isclose(written, defined, rtol=1e-5, atol=1e-7).mean() > 0.998  # all but ties


@every_format
def test_the_stated_errors_hold(format):
    weights = normal(64, 1024)
    error = np.square(format.decode(round_rows(weights, format)) - weights).mean()
    assert 1000 * error == pytest.approx(SEARCHES[format].error, rel=0.1)


@every_format
def test_extreme_weights_are_kept_or_refused(format):
    for size in 1e-4, 4e4:
        weights = np.resize(np.float32([size, -size, size / 2, 0]), (1, 256))
        np.testing.assert_allclose(format.decode(round_rows(weights, format)), weights, atol=size / 7)
    assert np.isfinite(format.decode(round_rows(normal(1, 256) * 1e-30, format))).all()
    for bad in np.nan, np.inf, -1e6:
        weights[0, 77] = bad
        with pytest.raises(Error, match="NaN, infinity, or a value too large"):
            round_rows(weights, format)


@pytest.mark.parametrize("dtype", recipes.MIXES)
def test_a_mix_is_the_same_in_either_file_and_at_load(tmp_path, wide_gguf, dtype):
    logits = llamapy.load(wide_gguf, quantize=dtype.upper()).logits(TOKENS)
    assert 0 < mean_kl(llamapy.load(wide_gguf).logits(TOKENS), logits) < 0.1
    llamapy.export(wide_gguf, tmp_path / "m.bin", dtype.upper())
    llamapy.export(tmp_path / "m.bin", tmp_path / "m.gguf")
    for name in "m.bin", "m.gguf":
        np.testing.assert_array_equal(llamapy.load(tmp_path / name).logits(TOKENS), logits)
    file_type = header.read(tmp_path / "m.gguf").keys["general.file_type"]
    assert gguf.LlamaFileType(file_type).name == f"MOSTLY_{dtype.upper()}"


def test_matrices_that_gguf_fuses_share_a_format(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    llamapy.export(build_hf_model(tmp_path, **FAMILIES["phi3"] | sizes), tmp_path / "m-Q4_K_M.gguf")
    formats = formats_in(tmp_path / "m-Q4_K_M.gguf")
    assert [formats[f"layers.1.{role}"] for role in ("wq", "wk", "wv", "wo")] == ["q6_k"] * 3 + ["q4_k"]


@pytest.mark.parametrize(
    ("name", "dtype", "format"),
    [
        ("z-Q4_K_M.gguf", None, "q4_k"),
        ("z.iq4_xs.gguf", None, "iq4_xs"),
        ("Q8_0.gguf", None, "q8_0"),
        ("z-BF16.gguf", None, "bf16"),
        ("z-Q4_K_M.gguf", "f16", "f16"),
        ("faq4_0.gguf", None, "f32"),
        ("q3_results.gguf", None, "f32"),
        ("z-q4_0.bin", None, "f32"),
    ],
)
def test_a_name_implies_its_dtype(tmp_path, wide_gguf, name, dtype, format):
    llamapy.export(wide_gguf, tmp_path / name, dtype)
    assert formats_in(tmp_path / name)["layers.0.wq"] == format


def test_a_name_that_cannot_be_met_is_refused(tmp_path, wide_gguf):
    done = llamapy_command("export", wide_gguf, tmp_path / "z-Q3_K_M.gguf")
    assert (done.returncode, done.stderr.count(b"\n"), list(tmp_path.iterdir())) == (1, 1, [])
    assert b"asks for Q3_K_M" in done.stderr


def test_a_file_that_is_what_the_name_says_is_not_rounded_again(tmp_path, wide_gguf):
    llamapy.export(wide_gguf, tmp_path / "other.gguf", "q5_k_m")
    edit_gguf(tmp_path / "other.gguf", tmp_path / "a.gguf", {"general.file_type": 15})  # another's recipe
    llamapy.export(tmp_path / "a.gguf", tmp_path / "b-Q4_K_M.gguf")
    assert formats_in(tmp_path / "b-Q4_K_M.gguf") == formats_in(tmp_path / "a.gguf")


def test_labels_are_made_and_kept(tmp_path):
    llamapy.export(build_hf_model(tmp_path / "my-tune-1.5"), tmp_path / "a.gguf")
    keys = header.read(tmp_path / "a.gguf").keys
    assert (keys["general.name"], keys["general.type"]) == ("my-tune-1.5", "model")
    assert keys["general.size_label"].endswith("K")
    edit_gguf(
        tmp_path / "a.gguf", tmp_path / "b.gguf", {"general.license": "mit", "general.quantized_by": "x"}
    )
    llamapy.export(tmp_path / "b.gguf", tmp_path / "c.bin", "f16")
    llamapy.export(tmp_path / "c.bin", tmp_path / "d.gguf")
    keys = header.read(tmp_path / "d.gguf").keys
    assert [keys.get(f"general.{key}") for key in ("name", "license", "quantized_by")] == [
        "my-tune-1.5",
        "mit",
        None,
    ]
    assert keys["general.file_type"] == gguf.LlamaFileType.MOSTLY_F16


def test_the_command_line_offers_every_dtype():
    assert (arguments.DTYPES, arguments.QUANTIZED_DTYPES) == (recipes.DTYPES, recipes.QUANTIZED_DTYPES)
