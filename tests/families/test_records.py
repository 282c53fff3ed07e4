"""One record and one line of the table are all that a family needs, if it has no new operation."""

from dataclasses import dataclass

import numpy as np
import pytest
from support import build_hf_model, edit_json, random_tokens, reference_logits

import llamapy
from llamapy.families import FAMILIES, Family
from llamapy.model import Config, Layer


@dataclass(frozen=True)
class LeaningConfig(Config):
    lean: float = 1.0


class LeaningLayer(Layer):
    def qkv(self, ops, h):
        q, k, v = super().qkv(ops, h)
        return ops.scale(q, self.config.model.lean * self.config.head_size**0.5), k, v


class Leaning(Family):
    """Granite with only one of its multipliers, so that `transformers` has a model to compare with."""

    name, gguf_name, hf_class, extras = "granite", "leaning", "GraniteForCausalLM", "leaning"
    config_type = LeaningConfig
    hf_fields = Family.hf_fields | {"attention_multiplier": "lean"}
    gguf_fields = Family.gguf_fields | {"lean": "lean"}

    def layer_type(self, config, index):
        return LeaningLayer


@pytest.mark.parametrize("device", ["cpu", "numpy"])
def test_a_new_family_runs_from_every_format(tmp_path, monkeypatch, device):
    monkeypatch.setitem(FAMILIES, "granite", Leaning())
    source = build_hf_model(tmp_path / "source", family="Granite", attention_multiplier=0.5)
    expected = reference_logits(source, tokens := random_tokens(100))
    for name, format in ("m.bin", "bin"), ("m.gguf", "gguf"), ("back", "hf"):
        llamapy.export(source, source := tmp_path / name, format=format)
        np.testing.assert_allclose(llamapy.load(source, device=device).logits(tokens), expected, atol=1e-3)
    np.testing.assert_allclose(reference_logits(source, tokens), expected, atol=1e-3)
    with pytest.raises(llamapy.Error, match="leaning"):
        llamapy.export(source, tmp_path / "c.bin", format="llama2c-v0")

    monkeypatch.delitem(FAMILIES, "granite")
    with pytest.raises(llamapy.Error, match="the family 'granite' is unknown"):
        llamapy.load(tmp_path / "m.bin")


@pytest.mark.parametrize("family", ["Mistral", "Qwen2", "Qwen3"])
def test_a_bin_that_does_not_name_its_family_still_opens(tmp_path, family):
    """The first release wrote none."""
    folder, path = build_hf_model(tmp_path / "hf", family=family, head_dim=12), tmp_path / "m.bin"
    llamapy.export(folder, path)
    key = b'"family": "%b",' % family.lower().encode()
    content = path.read_bytes()
    assert key in content
    path.write_bytes(content.replace(key, b" " * len(key)))
    old, new = llamapy.load(path), llamapy.load(folder)
    assert (old.config, old.fingerprint) == (new.config, new.fingerprint)


def test_mistral_without_a_window_is_written_without_one(tmp_path):
    folder = build_hf_model(tmp_path / "hf", family="Mistral")
    edit_json(folder / "config.json", sliding_window=None)
    llamapy.export(folder, tmp_path / "back", format="hf")
    assert llamapy.load(tmp_path / "back").config.sliding_window is None
