"""Between a `Config` and `config.json`, as transformers 4 or 5 writes it."""

import math
from typing import Any

from ...errors import Error
from ...families import FAMILIES, Family
from ...families.llama import without
from ...graph.rope_scaling import YARN_TURNS, RopeScaling, yarn_magnitude
from ...model import Config
from ..diagnose import check_settings
from .quantization import check_quantization

# Models that also take images or sound, with the text model that each has unless it names another.
WRAPPERS = {"gemma3": "gemma3_text", "gemma4": "gemma4_text", "gemma4_unified": "gemma4_unified_text"}
WRAPPERS |= {"mistral3": "mistral"}
_ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
_SCALING_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"},
    "longrope": {"factor", "attention_factor", "long_factor", "short_factor"},
    "proportional": {"factor"},
}
_SCALING_KEYS["yarn"] |= {"finetuned", "attn_factor", "yarn_attn_factor"}  # which transformers ignores


def is_multimodal(given: dict[str, Any]) -> bool:
    return str(given.get("model_type")) in WRAPPERS


def _text_settings(given: dict[str, Any]) -> dict[str, Any]:
    if not is_multimodal(given):
        return given
    if not isinstance(text := given.get("text_config"), dict):
        raise Error("the setting text_config is missing")
    # Whether there is a classifier is the wrapper's say.
    outer = {"tie_word_embeddings": given.get("tie_word_embeddings", True)}
    outer |= {key: given[key] for key in ("quantization_config", "quantization", "auto_map") if key in given}
    return {"model_type": WRAPPERS[given["model_type"]]} | text | outer


def _supported_family(given: dict[str, Any]) -> Family:
    model_type = str(given.get("model_type", "llama"))
    if model_type == "mistral" and "full_attention" in str(given.get("layer_types")):
        model_type = "ministral"  # as transformers has it
    if not (family := FAMILIES.get(model_type)):
        raise Error(
            f"model_type {model_type!r:.40} is not supported, only {', '.join([*FAMILIES, *WRAPPERS])}"
        )
    check_quantization(given)
    # Phi's own code is what transformers has since taken in.
    if "AutoModelForCausalLM" in (code := str(given.get("auto_map"))) and "modeling_phi3.Phi3For" not in code:
        raise Error("auto_map says that the model needs code of its own, which llamapy never runs")
    return family


def read_config(given: dict[str, Any]) -> Config:
    family = _supported_family(given := _text_settings(given))
    settings: dict[str, Any] = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0} | family.hf_defaults | given
    with check_settings(settings):
        # transformers 4 has the RoPE base at the top level, and version 5 among the RoPE settings.
        if not isinstance(rope := family.hf_rope(settings), dict):
            raise Error(f"the RoPE settings {rope!r:.60} are not supported")
        rope = {key: value for key, value in rope.items() if value is not None}
        for key, supported in family.hf_fixed.items():
            if (value := (settings | rope).get(key)) not in (None, supported):
                raise Error(f"{key} {value!r:.40} is not supported, only {supported!r}")

        heads = settings["num_attention_heads"]
        settings["num_key_value_heads"] = settings.get("num_key_value_heads") or heads
        settings["head_dim"] = settings.get("head_dim") or settings["hidden_size"] // heads
        own = family.fixed | family.read_hf(settings)
        return family.config_type(
            **{field: settings[key] for key, field in family.hf_fields.items() if field not in own},
            tied_classifier=bool(settings.get("tie_word_embeddings")),
            rope_theta=rope.get("rope_theta", settings["rope_theta"]),
            rope_scaling=_read_scaling(rope, settings),
            family=family.name,
            **own,
        )


def _read_scaling(rope: dict[str, Any], settings: dict[str, Any]) -> RopeScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in _SCALING_KEYS:
        raise Error(f"rope_type {kind!r:.40} is not supported, only {', '.join(_SCALING_KEYS)}")
    with check_settings(rope, _ROPE_KEYS | _SCALING_KEYS[kind]):
        if kind in ("default", "linear"):
            return RopeScaling(kind, rope["factor"]) if kind == "linear" else None
        if kind == "proportional":
            return RopeScaling(kind, rope.get("factor", 1.0), share=rope.get("partial_rotary_factor", 1.0))
        key, length = "original_max_position_embeddings", settings["max_position_embeddings"]
        original = settings.get(key) or rope.get(key, length)
        if kind == "llama3":
            turns = rope["low_freq_factor"], rope["high_freq_factor"]
            return RopeScaling(kind, rope["factor"], original, *turns)
        factor = rope.get("factor", length / original)
        if kind == "longrope":
            magnitude = rope.get("attention_factor", math.sqrt(1 + math.log(max(factor, 1), original)))
            long, short = (tuple(rope[f"{length}_factor"]) for length in ("long", "short"))
            return RopeScaling(kind, 1.0, original, magnitude=magnitude, table=long, short_table=short)
        magnitude = yarn_magnitude(factor)
        if (above := rope.get("mscale")) and (below := rope.get("mscale_all_dim")):
            magnitude = yarn_magnitude(factor, above) / yarn_magnitude(factor, below)
        turns = rope.get("beta_slow") or YARN_TURNS[0], rope.get("beta_fast") or YARN_TURNS[1]
        truncate = bool(rope.get("truncate", True))
        return RopeScaling(kind, factor, original, *turns, truncate, rope.get("attention_factor", magnitude))


def config_json(config: Config) -> dict[str, Any]:
    """In the spelling that both versions read. Raises `Error` with what the file would lose."""
    family = FAMILIES[config.family]
    settings = {
        "model_type": family.name,
        "architectures": [family.hf_class],
        **{key: value for key, value in family.hf_fixed.items() if key.startswith("hidden_act")},
        **{key: getattr(config, field) for key, field in family.hf_fields.items()},
        "tie_word_embeddings": config.tied_classifier,
        "pad_token_id": None,  # some families' default lies outside a small vocabulary
        "rope_theta": float(config.rope_theta),
        "rope_scaling": config.rope_scaling and _scaling_json(config.rope_scaling),
    }
    return family.write_hf(config, settings)


def _scaling_json(scaling: RopeScaling) -> dict[str, Any]:
    if scaling.kind == "table" or (scaling.kind not in ("yarn", "longrope") and scaling.magnitude != 1):
        raise Error("this RoPE scaling, which is none of transformers' kinds")
    rope = {"rope_type": scaling.kind, "factor": float(scaling.factor)}
    if scaling.kind == "proportional":
        rope["partial_rotary_factor"] = scaling.share
    elif scaling.kind != "linear":
        rope["original_max_position_embeddings"] = scaling.original_length
    if scaling.kind == "llama3":
        rope |= {"low_freq_factor": float(scaling.few_turns), "high_freq_factor": float(scaling.many_turns)}
    if scaling.kind == "longrope":
        rope = {"type": "longrope", "attention_factor": float(scaling.magnitude)} | without(rope, "factor")
        rope |= {"long_factor": scaling.table, "short_factor": scaling.short_table}
    if scaling.kind == "yarn":
        rope |= {"beta_slow": float(scaling.few_turns), "beta_fast": float(scaling.many_turns)}
        rope["truncate"] = scaling.truncate
        if not math.isclose(scaling.magnitude, yarn_magnitude(scaling.factor)):
            rope["attention_factor"] = float(scaling.magnitude)
    return rope
