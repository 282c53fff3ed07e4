"""Between a `Config` and the GGUF keys that start with the architecture's name."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import Error
from ...families import FAMILIES, Family, identified
from ...families.llama import without
from ...graph.rope_scaling import YARN_TURNS, RopeScaling, yarn_magnitude
from ...model import Config
from ..checkpoint import Tensors
from ..diagnose import check_settings
from ..naming import Naming

ROPE_TABLE = "rope_freqs.weight"  # divisors, despite the name; this is how GGUF has llama3 scaling
LONGROPE_TABLES = "rope_factors_long.weight", "rope_factors_short.weight"
SUPPRESSED = "tokenizer.ggml.suppress_tokens"

_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}
_SCALING = ["type", "factor", "attn_factor", "original_context_length", "finetuned"]
_SCALING += ["yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow", "yarn_truncate", "yarn_log_multiplier"]
_KNOWN = {*(f"rope.scaling.{key}" for key in _SCALING), "rope.scale_linear"}
_KNOWN |= {"attention.value_length", "rope.dimension_count"}
_KNOWN |= {"tensor_data_layout", "attention.layer_norm_epsilon"}  # llama.cpp reads neither for these families


def naming_of(family: Family) -> Naming:
    return Naming("gguf", family.gguf_half_split)


def read_config(family: Family, keys: dict[str, Any], tensors: Tensors) -> Config:
    """Takes the RoPE tables out of `tensors`."""
    prefix, naming = f"{family.gguf_name}.", naming_of(family)
    own = {key.removeprefix(prefix): _tidy(value) for key, value in keys.items() if key.startswith(prefix)}
    own = {key: value for key, value in own.items() if not key.startswith(("mm.", "vision.", "audio."))}
    # A key that the family reads, such as the number of experts, may have any value.
    for key, supported in without(family.gguf_fixed, *family.gguf_fields).items():
        if own.get(key, supported) != supported:
            raise Error(f"{prefix}{key} {own[key]!r:.40} is not supported, only {supported!r}")
    embedding = tensors.get(naming.key("token_embedding"))
    if not embedding or len(embedding.shape) != 2:
        raise Error(f"the matrix {naming.key('token_embedding')} is missing")

    with check_settings(own, {*_KNOWN, *family.gguf_fields, *family.gguf_fixed, *family.gguf_defaults}):
        defaults = {
            "attention.head_count_kv": own["attention.head_count"],
            "attention.key_length": own["embedding_length"] // own["attention.head_count"],
            "rope.freq_base": 10000.0,
        }
        window = own.get("attention.sliding_window") or None
        own = (
            defaults
            | family.gguf_defaults
            | own
            | {"vocab_size": embedding.shape[0], "attention.sliding_window": window}
        )
        fields = {field: own[key] for key, field in family.gguf_fields.items()}
        fields |= {"qkv_bias": naming.key("layers.0.bq", "qwen2") in tensors, "family": family.name}
        fields |= family.fixed | family.read_gguf(own, tensors)
        config = family.config_type(**fields, tied_classifier=naming.key("classifier") not in tensors)
        for key, size in _head_sizes(config).items():
            if own.get(key, size) != size:
                raise Error(f"{prefix}{key} {own[key]!r:.40} is not supported, only the head size")
        return identified(replace(config, rope_scaling=_read_scaling(own, config, tensors)))


def _head_sizes(config: Config) -> dict[str, int]:
    return {"attention.value_length": config.head_size, "rope.dimension_count": config.rope.head_size}


def _take_table(tensors: Tensors, name: str, config: Config) -> np.ndarray:
    table, size = tensors.pop(name), config.rope.head_size
    if table.shape != (size // 2,) or table.format.quantized:
        raise Error(f"the tensor {name} is {table.shape}, but the head size is {size}")
    return table.array()


def _read_scaling(own: dict[str, Any], config: Config, tensors: Tensors) -> RopeScaling | None:
    given = {key.removeprefix("rope.scaling."): value for key, value in own.items()}
    kind = given.get("type", "linear")
    original, magnitude = (
        given.get("original_context_length") or config.seq_len,
        given.get("attn_factor", 1.0),
    )
    if tensors.keys() >= {*LONGROPE_TABLES}:
        long, short = (tuple(_take_table(tensors, name, config).tolist()) for name in LONGROPE_TABLES)
        return RopeScaling("longrope", 1.0, original, magnitude=magnitude, table=long, short_table=short)
    if kind not in ("none", "linear", "yarn"):
        raise Error(f"RoPE scaling of the kind {kind!r:.40} is not supported")
    factor = 1.0 if kind == "none" else given.get("factor", given.get("rope.scale_linear")) or 1.0
    scaling = RopeScaling("linear", factor, magnitude=magnitude)
    if kind == "yarn":
        scaling = RopeScaling(
            "yarn",
            factor,
            original,
            given.get("yarn_beta_slow", YARN_TURNS[0]),
            given.get("yarn_beta_fast", YARN_TURNS[1]),
            bool(given.get("yarn_truncate", True)),
            # llama.cpp does not read `yarn_attn_factor`.
            magnitude * yarn_magnitude(factor) / yarn_magnitude(factor, given.get("yarn_log_multiplier", 0)),
        )
    if ROPE_TABLE not in tensors:
        return None if scaling == RopeScaling("linear") else scaling
    rope = config.rope_theta, config.rope.unscaled()
    divisors = tuple((_take_table(tensors, ROPE_TABLE, config) * scaling.divisors(*rope)).tolist())
    return RopeScaling("table", magnitude=scaling.magnitude, table=divisors).as_rule(*rope)


def read_sampling(keys: dict[str, Any]) -> dict[str, Any]:
    """The makers' defaults, as a `generation_config` has them. To llama.cpp, a negative one means 0."""
    given = {ours: _tidy(keys.get(f"general.sampling.{key}")) for key, ours in _SAMPLING.items()}
    numbers = {name: max(value, 0) for name, value in given.items() if type(value) in (int, float)}
    return numbers | ({"suppress_tokens": keys[SUPPRESSED]} if isinstance(keys.get(SUPPRESSED), list) else {})


def _tidy(value: Any) -> Any:
    """Floats are stored in 32 bits: 1e-05 again, for 9.999999747e-06."""
    return float(str(np.float32(value))) if type(value) is float and abs(value) < 1e38 else value


def config_keys(config: Config) -> tuple[Family, dict[str, Any], dict[str, np.ndarray]]:
    """The family to write it as, its keys, and the tables of a RoPE scaling that keys cannot say.

    Raises `Error` with what the file would lose.
    """
    family = FAMILIES[config.family]
    keys = {key: getattr(config, field) for key, field in family.gguf_fields.items()}
    floats = [key for key in keys if key.startswith("rope.freq_base") or key.endswith("epsilon")]
    keys |= {key: float(keys[key]) for key in floats} | _head_sizes(config) | family.write_gguf(config)
    scaling, tables = _scaling_keys(config, family) if config.rope_scaling else ({}, {})
    keys |= {f"rope.scaling.{key}": value for key, value in scaling.items()}

    written = FAMILIES[family.written_to_gguf_as(config, bool(tables))]
    if tables and ("table" if ROPE_TABLE in tables else "longrope") not in written.gguf_rope_tables:
        raise Error(f"this RoPE scaling in a {written.gguf_name} model")
    keys = {f"{written.gguf_name}.{key}": value for key, value in keys.items()}
    return written, keys, {name: np.array(table, np.float32) for name, table in tables.items()}


def _scaling_keys(config: Any, family: Family) -> tuple[dict[str, Any], dict[str, Any]]:
    scaling, magnitude, tables = config.rope_scaling, float(config.rope_scaling.magnitude), {}
    keys = {"type": scaling.kind, "factor": float(scaling.factor)}
    # llama.cpp reads no key for yarn's blend, so a blend of the model's own goes into a table.
    truncates = family.gguf_defaults.get("rope.scaling.yarn_truncate", True)
    usual_blend = (scaling.few_turns, scaling.many_turns) == YARN_TURNS and scaling.truncate >= truncates
    if scaling.kind == "yarn" and usual_blend:
        keys |= {"original_context_length": scaling.original_length}
        keys |= {"yarn_truncate": True} if scaling.truncate != truncates else {}
        magnitude /= yarn_magnitude(scaling.factor)
    elif scaling.kind == "longrope":
        keys = {"type": scaling.kind, "original_context_length": scaling.original_length}
        tables = dict(zip(LONGROPE_TABLES, (scaling.table, scaling.short_table), strict=True))
    elif scaling.kind != "linear":
        keys, tables = {}, {ROPE_TABLE: config.rope.divisors()}
    return keys | {"attn_factor": None if magnitude == 1 else magnitude}, tables
