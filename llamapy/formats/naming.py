"""What other formats call each tensor, and which rows of a head their RoPE turns together."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ..model import Config
from .checkpoint import StoredTensor, check_tensors, tensor_shapes

_NAMES = {  # ours: Meta's and llama2.c's, Hugging Face's, GGUF's
    "layers": ("layers", "model.layers", "blk"),
    "token_embedding": ("tok_embeddings.weight", "model.embed_tokens.weight", "token_embd.weight"),
    "attention_norm": ("attention_norm.weight", "input_layernorm.weight", "attn_norm.weight"),
    "wq": ("attention.wq.weight", "self_attn.q_proj.weight", "attn_q.weight"),
    "wk": ("attention.wk.weight", "self_attn.k_proj.weight", "attn_k.weight"),
    "wv": ("attention.wv.weight", "self_attn.v_proj.weight", "attn_v.weight"),
    "bq": ("attention.wq.bias", "self_attn.q_proj.bias", "attn_q.bias"),
    "bk": ("attention.wk.bias", "self_attn.k_proj.bias", "attn_k.bias"),
    "bv": ("attention.wv.bias", "self_attn.v_proj.bias", "attn_v.bias"),
    "q_norm": ("attention.q_norm.weight", "self_attn.q_norm.weight", "attn_q_norm.weight"),
    "k_norm": ("attention.k_norm.weight", "self_attn.k_norm.weight", "attn_k_norm.weight"),
    "wo": ("attention.wo.weight", "self_attn.o_proj.weight", "attn_output.weight"),
    "ffn_norm": ("ffn_norm.weight", "post_attention_layernorm.weight", "ffn_norm.weight"),
    "w1": ("feed_forward.w1.weight", "mlp.gate_proj.weight", "ffn_gate.weight"),
    "w3": ("feed_forward.w3.weight", "mlp.up_proj.weight", "ffn_up.weight"),
    "w2": ("feed_forward.w2.weight", "mlp.down_proj.weight", "ffn_down.weight"),
    "final_norm": ("norm.weight", "model.norm.weight", "output_norm.weight"),
    "classifier": ("output.weight", "lm_head.weight", "output.weight"),
}
_TURNED = ".wq", ".wk", ".bq", ".bk", ".q_norm", ".k_norm"  # their rows are what RoPE pairs up
# Tables that older code saved along with the weights, and that follow from the config.
_DERIVED = re.compile(r"(^|\.)(rotary_emb\.inv_freq|rope\.freqs|freqs_(cos|sin)|attention\.mask)$")


@dataclass(frozen=True)
class Naming:
    column: int  # of `_NAMES`
    half_split: bool  # RoPE turns rows j and j + head_size / 2 together, where we turn 2j and 2j + 1

    def key(self, name: str) -> str:
        return ".".join(part if part.isdigit() else _NAMES[part][self.column] for part in name.split("."))

    def to_ours(self, config: Config, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        stored = {key: tensor for key, tensor in stored.items() if not _DERIVED.search(key)}
        check_tensors(config, stored, self.key)
        grid = 2, config.head_size // 2
        return {name: self._paired(name, stored[self.key(name)], grid) for name, _ in tensor_shapes(config)}

    def from_ours(self, config: Config, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        grid = config.head_size // 2, 2
        return {self.key(name): self._paired(name, tensor, grid) for name, tensor in tensors.items()}

    def _paired(self, name: str, tensor: StoredTensor, grid: tuple[int, int]) -> StoredTensor:
        if not (self.half_split and name.endswith(_TURNED)):
            return tensor
        return replace(tensor, read=_transposing_heads(tensor.read, grid), tiled=None)


def _transposing_heads(read: Callable[..., np.ndarray], grid: tuple[int, int]) -> Callable[..., np.ndarray]:
    """Lay each head's rows out in a grid, and take them column by column. Quantised rows move as well."""
    head_size = grid[0] * grid[1]

    def read_transposed(start: int, stop: int) -> np.ndarray:
        first, last = start // head_size, -(-stop // head_size)
        heads = read(first * head_size, last * head_size).reshape(last - first, *grid, -1)
        rows = np.ascontiguousarray(heads.swapaxes(1, 2)).reshape((last - first) * head_size, -1)
        return rows[start % head_size :][: stop - start]

    return read_transposed


META, HUGGING_FACE = Naming(0, half_split=False), Naming(1, half_split=True)
GGUF = {"llama": Naming(2, False), "qwen2": Naming(2, True), "qwen3": Naming(2, True)}  # by architecture
