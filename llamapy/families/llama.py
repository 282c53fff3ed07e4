"""LLaMA's record. Another family's is a subclass, which holds only what differs."""

from typing import Any, NamedTuple

from ..errors import Error
from ..model import Config, Layer, LayerConfig, forward

type Settings = dict[str, Any]


class Names(NamedTuple):
    """What other formats call one of our tensors."""

    meta: str  # llama2.c's too
    hf: str
    gguf: str
    turned: bool = False  # RoPE turns its rows in pairs, and formats differ in which rows make a pair


NAMES = {
    "layers": Names("layers", "model.layers", "blk"),
    "token_embedding": Names("tok_embeddings.weight", "model.embed_tokens.weight", "token_embd.weight"),
    "attention_norm": Names("attention_norm.weight", "input_layernorm.weight", "attn_norm.weight"),
    "wq": Names("attention.wq.weight", "self_attn.q_proj.weight", "attn_q.weight", turned=True),
    "wk": Names("attention.wk.weight", "self_attn.k_proj.weight", "attn_k.weight", turned=True),
    "wv": Names("attention.wv.weight", "self_attn.v_proj.weight", "attn_v.weight"),
    "wo": Names("attention.wo.weight", "self_attn.o_proj.weight", "attn_output.weight"),
    "ffn_norm": Names("ffn_norm.weight", "post_attention_layernorm.weight", "ffn_norm.weight"),
    "w1": Names("feed_forward.w1.weight", "mlp.gate_proj.weight", "ffn_gate.weight"),
    "w3": Names("feed_forward.w3.weight", "mlp.up_proj.weight", "ffn_up.weight"),
    "w2": Names("feed_forward.w2.weight", "mlp.down_proj.weight", "ffn_down.weight"),
    "final_norm": Names("norm.weight", "model.norm.weight", "output_norm.weight"),
    "classifier": Names("output.weight", "lm_head.weight", "output.weight"),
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


class Family:
    name = "llama"  # the `model_type` of config.json
    extras = ""  # in words, what it computes that LLaMA does not
    mark = ""  # a field of `Config` that tells this family, in a file that does not name it
    fixed: Settings = {}  # fields of `Config` that all its models have
    config_type = Config
    forward = staticmethod(forward)
    tensor_names = NAMES
    # For calibration: the first matrix to read an input, and the tensors whose rows scale that input.
    input_scalers = {"wq": ["attention_norm"], "wo": ["wv"], "w1": ["ffn_norm"], "w2": ["w3"]}

    hf_class = "LlamaForCausalLM"
    hf_fields = HF_FIELDS
    hf_defaults: Settings = {"max_position_embeddings": 2048}  # what transformers takes for an absent key
    gguf_name = "llama"  # its architecture
    gguf_fields = GGUF_FIELDS
    gguf_half_split = False  # see `Naming`

    def layer_type(self, config: Config, index: int) -> type[Layer]:
        return Layer

    def layer_config(self, config: Config, index: int) -> LayerConfig:
        q_dim, kv_dim = config.n_heads * config.head_size, config.n_kv_heads * config.head_size
        sizes = config.dim, config.hidden_dim, q_dim, kv_dim, config.head_size
        return LayerConfig(*sizes, config.norm_epsilon, config.rope, config.sliding_window)

    def read_hf(self, settings: Settings) -> Settings:
        """The fields of `Config` that take more than a look-up in `hf_fields`."""
        check_alike(set(settings.get("layer_types") or []))
        if (window := settings.get("sliding_window")) and window < settings["max_position_embeddings"]:
            raise Error("sliding_window is not supported with model_type 'llama'; 'mistral' has it")
        return {}

    def write_hf(self, config: Config) -> Settings:
        """The inverse of `read_hf`. Raises `Error` with what config.json would lose."""
        return {}

    def written_to_gguf_as(self, config: Config, has_rope_table: bool) -> str:
        """The family whose architecture can hold a model. Raises `Error` with what GGUF would lose."""
        return self.name


def check_alike(layer_types: set[str]) -> None:
    if len(layer_types) > 1 or layer_types - {"full_attention", "sliding_attention"}:
        raise Error("layer_types or max_window_layers: layers that differ in attention are not supported")
