"""Between a `Config` and `config.json`, as transformers 4 or 5 writes it."""

import math
from typing import Any

from ...errors import Error
from ...families import FAMILIES, Family
from ...graph.rope_scaling import YARN_TURNS, RopeScaling, yarn_magnitude
from ...model import Config
from ..diagnose import check_settings

# Settings that would change the result, with the only value of each that the forward pass computes.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "use_mrope": False,
    "is_causal": True,
    "dual_chunk_attention_config": None,
}
_ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
_SCALING_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"},
}
_SCALING_KEYS["yarn"] |= {"finetuned", "attn_factor", "yarn_attn_factor"}  # which transformers ignores


def supported_family(given: dict[str, Any]) -> Family:
    model_type = str(given.get("model_type", "llama"))
    if not (family := FAMILIES.get(model_type)):
        raise Error(f"model_type {model_type!r:.40} is not supported, only {', '.join(FAMILIES)}")
    if method := given.get("quantization_config"):
        name = method.get("quant_method") if isinstance(method, dict) else method
        remedy = "use the unquantised weights, or GGUF"
        raise Error(f"quantization_config ({name!s:.40}) is not supported; {remedy}")
    if "AutoModelForCausalLM" in str(given.get("auto_map")):
        raise Error("auto_map says that the model needs code of its own, which llamapy never runs")
    return family


def read_config(given: dict[str, Any]) -> Config:
    family = supported_family(given)
    # transformers 4 has the RoPE base at the top level, and version 5 inside `rope_parameters`.
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise Error(f"the RoPE settings {rope!r:.60} are not supported")
    rope = {key: value for key, value in rope.items() if value is not None}
    settings: dict[str, Any] = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0} | family.hf_defaults | given
    for key, supported in _FIXED.items():
        if (value := (settings | rope).get(key)) not in (None, supported):
            raise Error(f"{key} {value!r:.40} is not supported, only {supported!r}")

    with check_settings(settings):
        heads = settings["num_attention_heads"]
        settings["num_key_value_heads"] = settings.get("num_key_value_heads") or heads
        settings["head_dim"] = settings.get("head_dim") or settings["hidden_size"] // heads
        return family.config_type(
            **{field: settings[key] for key, field in family.hf_fields.items()},
            tied_classifier=bool(settings.get("tie_word_embeddings")),
            rope_theta=rope.get("rope_theta", settings["rope_theta"]),
            rope_scaling=_read_scaling(rope, settings),
            family=family.name,
            **family.fixed | family.read_hf(settings),
        )


def _read_scaling(rope: dict[str, Any], settings: dict[str, Any]) -> RopeScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in _SCALING_KEYS:
        raise Error(f"rope_type {kind!r:.40} is not supported, only {', '.join(_SCALING_KEYS)}")
    with check_settings(rope, _ROPE_KEYS | _SCALING_KEYS[kind]):
        if kind in ("default", "linear"):
            return RopeScaling(kind, rope["factor"]) if kind == "linear" else None
        key, length = "original_max_position_embeddings", settings["max_position_embeddings"]
        original = settings.get(key) or rope.get(key, length)
        if kind == "llama3":
            turns = rope["low_freq_factor"], rope["high_freq_factor"]
            return RopeScaling(kind, rope["factor"], original, *turns)
        factor = rope.get("factor", length / original)
        magnitude = yarn_magnitude(factor)
        if (above := rope.get("mscale")) and (below := rope.get("mscale_all_dim")):
            magnitude = yarn_magnitude(factor, above) / yarn_magnitude(factor, below)
        turns = rope.get("beta_slow") or YARN_TURNS[0], rope.get("beta_fast") or YARN_TURNS[1]
        truncate = bool(rope.get("truncate", True))
        return RopeScaling(kind, factor, original, *turns, truncate, rope.get("attention_factor", magnitude))


def config_json(config: Config) -> dict[str, Any]:
    """In the spelling that both versions read. Raises `Error` with what the file would lose."""
    family = FAMILIES[config.family]
    return {
        "model_type": family.name,
        "architectures": [family.hf_class],
        "hidden_act": "silu",
        **{key: getattr(config, field) for key, field in family.hf_fields.items()},
        "tie_word_embeddings": config.tied_classifier,
        "rope_theta": float(config.rope_theta),
        "rope_scaling": config.rope_scaling and _scaling_json(config.rope_scaling),
    } | family.write_hf(config)


def _scaling_json(scaling: RopeScaling) -> dict[str, Any]:
    if scaling.kind == "table" or (scaling.kind != "yarn" and scaling.magnitude != 1):
        raise Error("this RoPE scaling, which is none of transformers' kinds")
    rope = {"rope_type": scaling.kind, "factor": float(scaling.factor)}
    if scaling.kind != "linear":
        rope["original_max_position_embeddings"] = scaling.original_length
    if scaling.kind == "llama3":
        rope |= {"low_freq_factor": float(scaling.few_turns), "high_freq_factor": float(scaling.many_turns)}
    if scaling.kind == "yarn":
        rope |= {"beta_slow": float(scaling.few_turns), "beta_fast": float(scaling.many_turns)}
        rope["truncate"] = scaling.truncate
        if not math.isclose(scaling.magnitude, yarn_magnitude(scaling.factor)):
            rope["attention_factor"] = float(scaling.magnitude)
    return rope
