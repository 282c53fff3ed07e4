"""LLaMA's record. Another family's is a subclass, which holds only what differs."""

from collections.abc import Collection
from typing import Any, NamedTuple

from ..errors import Error
from ..model import Config, Layer, LayerConfig, TransformerWeights, forward

type Settings = dict[str, Any]


class Names(NamedTuple):
    """What other formats call one of our tensors.

    Tensors of one name are fused: the file has their rows in one tensor, in the order of the layer's fields.
    A `*` is an expert's number, where each has a tensor of its own. After a `|` comes another spelling.
    """

    hf: str
    gguf: str
    meta: str = ""  # llama2.c's too
    turned: bool = False  # RoPE turns its rows in pairs, and formats differ in which rows make a pair
    by_expert: bool = False  # it is a vector, which files hold as a matrix with a row for each expert


NAMES = {
    "layers": Names("model.layers", "blk", "layers"),
    "token_embedding": Names("model.embed_tokens.weight", "token_embd.weight", "tok_embeddings.weight"),
    "attention_norm": Names("input_layernorm.weight", "attn_norm.weight", "attention_norm.weight"),
    "wq": Names("self_attn.q_proj.weight", "attn_q.weight", "attention.wq.weight", turned=True),
    "wk": Names("self_attn.k_proj.weight", "attn_k.weight", "attention.wk.weight", turned=True),
    "wv": Names("self_attn.v_proj.weight", "attn_v.weight", "attention.wv.weight"),
    "wo": Names("self_attn.o_proj.weight", "attn_output.weight", "attention.wo.weight"),
    "ffn_norm": Names("post_attention_layernorm.weight", "ffn_norm.weight", "ffn_norm.weight"),
    "w1": Names("mlp.gate_proj.weight", "ffn_gate.weight", "feed_forward.w1.weight"),
    "w3": Names("mlp.up_proj.weight", "ffn_up.weight", "feed_forward.w3.weight"),
    "w2": Names("mlp.down_proj.weight", "ffn_down.weight", "feed_forward.w2.weight"),
    "final_norm": Names("model.norm.weight", "output_norm.weight", "norm.weight"),
    "classifier": Names("lm_head.weight", "output.weight", "output.weight"),
}
# From each format's keys to the fields of `Config`.
HF_FIELDS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "head_dim": "head_size",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "seq_len",
    "rms_norm_eps": "norm_epsilon",
}
GGUF_FIELDS = {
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
# Settings that would change the result, with the only value of each that the forward pass computes.
HF_FIXED: Settings = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "use_mrope": False,
    "is_causal": True,
    "dual_chunk_attention_config": None,
}
GGUF_FIXED: Settings = {"attention.causal": True, "rope.scaling.yarn_ext_factor": 1}
GGUF_FIXED |= dict.fromkeys(["expert_count", "expert_used_count", "expert_shared_feed_forward_length"], 0)


class Family:
    name = "llama"  # the `model_type` of config.json
    extras = ""  # in words, what it computes that LLaMA does not
    fixed: Settings = {}  # fields of `Config` that all its models have
    config_type: type[Any] = Config
    weights_type: type[Any] = TransformerWeights
    forward: Any = staticmethod(forward)
    tensor_names = NAMES
    # For calibration: the first matrix to read an input, and the tensors whose rows scale that input.
    input_scalers = {"wq": ["attention_norm"], "wo": ["wv"], "w1": ["ffn_norm"], "w2": ["w3"]}

    hf_class = "LlamaForCausalLM"
    hf_fields, hf_fixed = HF_FIELDS, HF_FIXED
    hf_defaults: Settings = {"max_position_embeddings": 2048}  # what transformers takes for an absent key
    hf_norms_lack_one = False  # a norm multiplies by 1 + its stored weight
    hf_interleaves_experts = False  # gate and up alternate, and an expert's matrix is (inputs, outputs)

    gguf_name = "llama"  # its architecture
    gguf_mark = ""  # a key that tells this family from the others of that architecture
    gguf_fields, gguf_fixed = GGUF_FIELDS, GGUF_FIXED
    gguf_defaults: Settings = {}  # for an absent key. Those of `read_gguf` are listed here too
    gguf_half_split = False  # see `Naming`
    gguf_rope_tables: tuple[str, ...] = "table", "longrope"  # the kinds that llama.cpp reads for it

    def layer_type(self, config: Any, index: int) -> type[Layer]:
        return Layer

    def layer_config(self, config: Any, index: int) -> LayerConfig:
        q_dim, kv_dim = config.n_heads * config.head_size, config.n_kv_heads * config.head_size
        sizes = config.dim, config.hidden_dim, q_dim, kv_dim, config.head_size
        return LayerConfig(*sizes, config.norm_epsilon, config.rope, config.sliding_window, config)

    def absent(self, config: Any, index: int | None) -> Collection[str]:
        """The weights that this layer has no use for, or with None, those outside the layers."""
        return ()

    def cache_owner(self, config: Any, index: int) -> int:
        """The layer whose keys and values this one attends to."""
        return index

    def hf_rope(self, settings: Settings) -> Any:
        """The settings of `Config.rope`. transformers 4 and 5 have them under different keys."""
        return settings.get("rope_scaling") or settings.get("rope_parameters") or {}

    def read_hf(self, settings: Settings) -> Settings:
        """The fields of `Config` that take more than a look-up in `hf_fields`."""
        check_alike(set(settings.get("layer_types") or []))
        if (window := settings.get("sliding_window")) and window < settings["max_position_embeddings"]:
            raise Error(f"sliding_window is not supported with model_type {self.name!r}; 'mistral' has it")
        return {}

    def write_hf(self, config: Any, settings: Settings) -> Settings:
        """Adds the inverse of `read_hf` to the settings. Raises `Error` with what config.json would lose."""
        return settings

    def read_gguf(self, keys: Settings, tensors: Collection[str]) -> Settings:
        """As `read_hf`. The keys lack the architecture's name."""
        return {}

    def write_gguf(self, config: Any) -> Settings:
        """The inverse of `read_gguf`. Raises `Error` with what the file would lose."""
        return {}

    def written_to_gguf_as(self, config: Any, has_rope_table: bool) -> str:
        """The family whose architecture can hold a model."""
        return self.name


def without(table: Settings, *keys: str) -> Settings:
    return {key: value for key, value in table.items() if key not in keys}


def check_alike(layer_types: set[str]) -> None:
    if len(layer_types) > 1 or layer_types - {"full_attention", "sliding_attention"}:
        raise Error("layer_types or max_window_layers: layers that differ in attention are not supported")
