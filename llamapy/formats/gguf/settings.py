"""Between a `Config` and the GGUF keys that start with the architecture's name."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import Error
from ...families import FAMILIES, Family, identified
from ...graph.rope_scaling import YARN_TURNS, RopeScaling, yarn_magnitude
from ...model import Config
from ..checkpoint import StoredTensor, Tensors
from ..diagnose import check_settings
from ..naming import Naming

ROPE_TABLE = "rope_freqs.weight"  # divisors, despite the name; this is how GGUF has llama3 scaling

_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}
_HEAD_SIZES = "attention.value_length", "rope.dimension_count"
# Keys with the only value of each that the forward pass computes.
_FIXED = {
    "expert_count": 0,
    "expert_used_count": 0,
    "attention.causal": True,
    "rope.scaling.yarn_ext_factor": 1,
}
_SCALING = ["type", "factor", "attn_factor", "original_context_length", "finetuned"]
_SCALING += ["yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow", "yarn_truncate"]
_KNOWN = {*_HEAD_SIZES, *_FIXED, *(f"rope.scaling.{key}" for key in _SCALING), "rope.scale_linear"}
_KNOWN |= {"tensor_data_layout", "attention.layer_norm_epsilon"}  # llama.cpp reads neither for these families


def naming_of(family: Family) -> Naming:
    return Naming("gguf", family.gguf_half_split)


def read_config(family: Family, keys: dict[str, Any], tensors: Tensors) -> Config:
    """Takes the RoPE table out of `tensors`."""
    prefix, naming = f"{family.gguf_name}.", naming_of(family)
    own = {key.removeprefix(prefix): _tidy(value) for key, value in keys.items() if key.startswith(prefix)}
    for key, supported in _FIXED.items():
        if own.get(key, supported) != supported:
            raise Error(f"{prefix}{key} {own[key]!r:.40} is not supported, only {supported!r}")
    embedding = tensors.get(naming.key("token_embedding"))
    if not embedding or len(embedding.shape) != 2:
        raise Error(f"the matrix {naming.key('token_embedding')} is missing")

    with check_settings(own, {*_KNOWN, *family.gguf_fields}):
        defaults = {
            "attention.head_count_kv": own["attention.head_count"],
            "attention.key_length": own["embedding_length"] // own["attention.head_count"],
            "rope.freq_base": 10000.0,
        }
        window = own.get("attention.sliding_window") or None
        own = defaults | own | {"vocab_size": embedding.shape[0], "attention.sliding_window": window}
        biased: dict[str, Any] = {"qkv_bias": naming.key("layers.0.bq", "qwen2") in tensors}
        config = family.config_type(
            **{field: own[key] for key, field in family.gguf_fields.items()},
            tied_classifier=naming.key("classifier") not in tensors,
            family=family.name,
            **biased | family.fixed,
        )
        for key in _HEAD_SIZES:
            if own.get(key, config.head_size) != config.head_size:
                raise Error(f"{prefix}{key} {own[key]!r:.40} is not supported, only the head size")
        scaling = _read_scaling(own, config, tensors.pop(ROPE_TABLE, None))
        return identified(replace(config, rope_scaling=scaling))


def _read_scaling(own: dict[str, Any], config: Config, table: StoredTensor | None) -> RopeScaling | None:
    given = {key.removeprefix("rope.scaling."): value for key, value in own.items()}
    kind = given.get("type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise Error(f"RoPE scaling of the kind {kind!r:.40} is not supported")
    factor = 1.0 if kind == "none" else given.get("factor", given.get("rope.scale_linear")) or 1.0
    scaling = RopeScaling("linear", factor, magnitude=given.get("attn_factor", 1.0))
    if kind == "yarn":
        scaling = RopeScaling(
            "yarn",
            factor,
            given.get("original_context_length") or config.seq_len,
            given.get("yarn_beta_slow", YARN_TURNS[0]),
            given.get("yarn_beta_fast", YARN_TURNS[1]),
            bool(given.get("yarn_truncate", True)),
            scaling.magnitude * yarn_magnitude(factor),  # llama.cpp does not read `yarn_attn_factor`
        )
    if not table:
        return None if scaling == RopeScaling("linear") else scaling
    if table.shape != (config.head_size // 2,) or table.format.quantized:
        raise Error(f"the tensor {ROPE_TABLE} is {table.shape}, but the head size is {config.head_size}")
    rope = config.rope_theta, config.rope.unscaled()
    divisors = tuple((table.values(0, table.shape[0]).ravel() * scaling.divisors(*rope)).tolist())
    return RopeScaling("table", magnitude=scaling.magnitude, table=divisors).as_rule(*rope)


def read_sampling(keys: dict[str, Any]) -> dict[str, Any]:
    """The makers' defaults, as a `generation_config` has them. To llama.cpp, a negative one means 0."""
    given = {ours: _tidy(keys.get(f"general.sampling.{key}")) for key, ours in _SAMPLING.items()}
    return {name: max(value, 0) for name, value in given.items() if type(value) in (int, float)}


def _tidy(value: Any) -> Any:
    """Floats are stored in 32 bits: 1e-05 again, for 9.999999747e-06."""
    return float(str(np.float32(value))) if type(value) is float and abs(value) < 1e38 else value


def config_keys(config: Config) -> tuple[Family, dict[str, Any], np.ndarray | None]:
    """The family to write it as, its keys, and the RoPE table if the keys cannot say the scaling.

    Raises `Error` with what the file would lose.
    """
    family = FAMILIES[config.family]
    keys = {key: getattr(config, field) for key, field in family.gguf_fields.items()}
    keys |= {"rope.freq_base": float(config.rope_theta), **dict.fromkeys(_HEAD_SIZES, config.head_size)}
    keys["attention.layer_norm_rms_epsilon"] = float(config.norm_epsilon)
    table = None
    if scaling := config.rope_scaling:
        magnitude = float(scaling.magnitude)
        # llama.cpp reads no key for yarn's blend, so a blend of the model's own goes into the table.
        usual_blend = (scaling.few_turns, scaling.many_turns) == YARN_TURNS and scaling.truncate
        if scaling.kind == "yarn" and usual_blend:
            keys["rope.scaling.original_context_length"] = scaling.original_length
            magnitude /= yarn_magnitude(scaling.factor)
        elif scaling.kind != "linear":
            table = np.array(config.rope.divisors(), np.float32)
        if table is None:
            keys |= {"rope.scaling.type": scaling.kind, "rope.scaling.factor": float(scaling.factor)}
        keys["rope.scaling.attn_factor"] = None if magnitude == 1 else magnitude

    written = FAMILIES[family.written_to_gguf_as(config, table is not None)]
    return written, {f"{written.gguf_name}.{key}": value for key, value in keys.items()}, table
