"""One record and one line of the table are all that a family needs, if it has no new operation."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from support import build_hf_model, edit_json, random_tokens, reference_logits

import llamapy
from llamapy.families import FAMILIES, Family
from llamapy.model import Config, RopeConfig


@dataclass(frozen=True)
class SkippingConfig(Config):
    rope_skip: int = 4


class NoRope(RopeConfig):
    def frequencies(self):
        return np.zeros(self.head_size // 2, np.float32)


class Skipping(Family):
    """Every n-th layer has no RoPE. `transformers` has such a model to compare with."""

    name, gguf_name, hf_class, extras = "smollm3", "smollm3", "SmolLM3ForCausalLM", "layers without RoPE"
    config_type = SkippingConfig
    hf_fields = Family.hf_fields | {"no_rope_layer_interval": "rope_skip"}
    gguf_fields = Family.gguf_fields | {"rope.skip": "rope_skip"}

    def layer_config(self, config, index):
        layer = super().layer_config(config, index)
        return layer if (index + 1) % config.rope_skip else replace(layer, rope=NoRope(2, config.head_size))

    def write_hf(self, config):
        return {"pad_token_id": None}


class Alternating(Family):
    """Only every other layer slides."""

    name = "ministral"

    def read_hf(self, settings):
        return {"sliding_window": settings["sliding_window"]}

    def layer_config(self, config, index):
        return replace(super().layer_config(config, index), window=None if index else config.sliding_window)


@pytest.mark.parametrize("device", ["cpu", "numpy"])
def test_a_new_family_runs_from_every_format(tmp_path, monkeypatch, device):
    monkeypatch.setitem(FAMILIES, "smollm3", Skipping())
    settings = {"num_hidden_layers": 3, "no_rope_layer_interval": 2, "pad_token_id": None}
    source, tokens = build_hf_model(tmp_path / "source", family="SmolLM3", **settings), random_tokens(100)
    expected = reference_logits(source, tokens)
    for name, format in ("m.bin", "bin"), ("m.gguf", "gguf"), ("back", "hf"):
        llamapy.export(source, source := tmp_path / name, format=format)
        np.testing.assert_allclose(llamapy.load(source, device=device).logits(tokens), expected, atol=1e-3)
    np.testing.assert_allclose(reference_logits(source, tokens), expected, atol=1e-3)
    with pytest.raises(llamapy.Error, match="layers without RoPE"):
        llamapy.export(source, tmp_path / "c.bin", format="llama2c-v0")

    monkeypatch.delitem(FAMILIES, "smollm3")
    with pytest.raises(llamapy.Error, match="the family 'smollm3' is unknown"):
        llamapy.load(tmp_path / "m.bin")


@pytest.mark.parametrize("device", ["cpu", "numpy"])
def test_each_layer_has_its_own_window(tmp_path, monkeypatch, device):
    monkeypatch.setitem(FAMILIES, "ministral", Alternating())
    settings = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 12}
    folder, tokens = build_hf_model(tmp_path, family="Ministral", **settings), random_tokens(400)
    logits = llamapy.load(folder, device=device).logits(tokens)
    np.testing.assert_allclose(logits, reference_logits(folder, tokens), atol=1e-3)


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
