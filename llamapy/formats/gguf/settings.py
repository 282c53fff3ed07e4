"""Between a `Config` and the GGUF keys that start with the architecture's name."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import Error
from ...graph.rope_scaling import YARN_TURNS, RopeScaling, yarn_magnitude
from ...model import Config
from ..checkpoint import StoredTensor
from ..diagnose import check_settings
from ..naming import GGUF

ROPE_TABLE = "rope_freqs.weight"  # divisors, despite the name; this is how GGUF has llama3 scaling

_FIELDS = {
    "embedding_length": "dim",
    "feed_forward_length": "hidden_dim",
    "block_count": "n_layers",
    "attention.head_count": "n_heads",
    "attention.head_count_kv": "n_kv_heads",
    "attention.key_length": "head_size",
    "vocab_size": "vocab_size",
    "context_length": "seq_len",
    "rope.freq_base": "rope_theta",
    "attention.layer_norm_rms_epsilon": "norm_epsilon",
    "attention.sliding_window": "sliding_window",
}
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
_KNOWN = {*_FIELDS, *_HEAD_SIZES, *_FIXED, *(f"rope.scaling.{key}" for key in _SCALING), "rope.scale_linear"}
_KNOWN |= {"tensor_data_layout", "attention.layer_norm_epsilon"}  # llama.cpp reads neither for these families


def read_config(architecture: str, keys: dict[str, Any], tensors: dict[str, StoredTensor]) -> Config:
    """Takes the RoPE table out of `tensors`."""
    prefix, naming = f"{architecture}.", GGUF[architecture]
    own = {key.removeprefix(prefix): _tidy(value) for key, value in keys.items() if key.startswith(prefix)}
    for key, supported in _FIXED.items():
        if own.get(key, supported) != supported:
            raise Error(f"{prefix}{key} {own[key]!r:.40} is not supported, only {supported!r}")
    embedding = tensors.get(naming.key("token_embedding"))
    if not embedding or len(embedding.shape) != 2:
        raise Error(f"the matrix {naming.key('token_embedding')} is missing")

    with check_settings(own, _KNOWN):
        defaults = {
            "attention.head_count_kv": own["attention.head_count"],
            "attention.key_length": own["embedding_length"] // own["attention.head_count"],
            "rope.freq_base": 10000.0,
        }
        window = own.get("attention.sliding_window") or None
        own = defaults | own | {"vocab_size": embedding.shape[0], "attention.sliding_window": window}
        config = Config(
            **{field: own[key] for key, field in _FIELDS.items()},
            tied_classifier=naming.key("classifier") not in tensors,
            qkv_bias=architecture == "qwen2" or naming.key("layers.0.bq") in tensors,
            qk_norm=architecture == "qwen3",
        )
        for key in _HEAD_SIZES:
            if own.get(key, config.head_size) != config.head_size:
                raise Error(f"{prefix}{key} {own[key]!r:.40} is not supported, only the head size")
        return replace(config, rope_scaling=_read_scaling(own, config, tensors.pop(ROPE_TABLE, None)))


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
    divisors = table.values(0, table.shape[0]).ravel() * scaling.divisors(config.rope_theta, config.head_size)
    return RopeScaling.from_table(divisors, config.rope_theta, scaling.magnitude)


def read_sampling(keys: dict[str, Any]) -> dict[str, Any]:
    """The makers' defaults, as a `generation_config` has them. To llama.cpp, a negative one means 0."""
    given = {ours: _tidy(keys.get(f"general.sampling.{key}")) for key, ours in _SAMPLING.items()}
    return {name: max(value, 0) for name, value in given.items() if type(value) in (int, float)}


def _tidy(value: Any) -> Any:
    """Floats are stored in 32 bits: 1e-05 again, for 9.999999747e-06."""
    return float(str(np.float32(value))) if type(value) is float and abs(value) < 1e38 else value


def config_keys(config: Config) -> tuple[str, dict[str, Any], np.ndarray | None]:
    """The architecture, its keys, and the RoPE table if the keys cannot say the scaling.

    Raises `Error` with what the file would lose.
    """
    keys = {key: getattr(config, field) for key, field in _FIELDS.items()}
    keys |= {"rope.freq_base": float(config.rope_theta), **dict.fromkeys(_HEAD_SIZES, config.head_size)}
    keys["attention.layer_norm_rms_epsilon"] = float(config.norm_epsilon)
    table = None
    if scaling := config.rope_scaling:
        magnitude = float(scaling.magnitude)
        # llama.cpp reads no key for yarn's blend, so a blend of the model's own goes into the table.
        if (
            scaling.kind == "yarn"
            and (scaling.few_turns, scaling.many_turns) == YARN_TURNS
            and scaling.truncate
        ):
            keys["rope.scaling.original_context_length"] = scaling.original_length
            magnitude /= yarn_magnitude(scaling.factor)
        elif scaling.kind != "linear":
            table = scaling.divisors(config.rope_theta, config.head_size).astype(np.float32)
        if table is None:
            keys |= {"rope.scaling.type": scaling.kind, "rope.scaling.factor": float(scaling.factor)}
        keys["rope.scaling.attn_factor"] = None if magnitude == 1 else magnitude

    # llama.cpp's `llama` takes biases too, and it alone takes the table.
    fits_qwen2 = config.qkv_bias and table is None and config.n_heads * config.head_size == config.dim
    architecture = "qwen3" if config.qk_norm else "qwen2" if fits_qwen2 else "llama"
    if config.qk_norm and table is not None:
        raise Error("this RoPE scaling in a Qwen3 model")
    return architecture, {f"{architecture}.{key}": value for key, value in keys.items()}, table
