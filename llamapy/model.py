"""LLaMA: its shape, its weights, what changes as it runs, and the forward pass."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import Error, check_fields
from .graph.recording import Graph, Tensor
from .graph.rope_scaling import RopeScaling, plain_frequencies
from .kv_cache.pages import Batch, KVCache
from .quant.formats import Matrix


@dataclass(frozen=True)
class Config:
    dim: int  # width of a token's vector between layers
    hidden_dim: int  # width inside the feed-forward network
    n_layers: int
    n_heads: int  # query heads
    n_kv_heads: int  # key-value heads; each serves n_heads / n_kv_heads query heads
    head_size: int
    vocab_size: int
    seq_len: int  # the context length that the model was trained for
    tied_classifier: bool  # the embedding table is also the classifier
    rope_theta: float = 10000.0
    norm_epsilon: float = 1e-5
    # What the families add to the first LLaMA.
    rope_scaling: RopeScaling | None = None  # Llama 3.1, and other long contexts
    sliding_window: int | None = None  # Mistral: a token sees only this many positions
    qkv_bias: bool = False  # Qwen2
    qk_norm: bool = False  # Qwen3

    def __post_init__(self) -> None:
        check_fields(self)
        if self.rope_theta <= 1:
            raise Error(f"the RoPE base is {self.rope_theta}, but must be above 1")
        if self.rope_scaling and len(self.rope_scaling.table) not in (0, self.head_size // 2):
            raise Error(f"the table of RoPE divisors does not fit heads of {self.head_size}")
        if self.n_heads % self.n_kv_heads:
            raise Error(f"{self.n_kv_heads} key-value heads cannot serve {self.n_heads} query heads evenly")
        if self.head_size % 2:
            raise Error(f"the head size is {self.head_size}, but RoPE turns pairs and needs an even one")

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """The fields of `LayerWeights`. A matrix is (outputs, inputs)."""
        dim, hidden_dim = self.dim, self.hidden_dim
        q_dim, kv_dim = self.n_heads * self.head_size, self.n_kv_heads * self.head_size
        return {
            "attention_norm": (dim,),
            "wq": (q_dim, dim),
            "wk": (kv_dim, dim),
            "wv": (kv_dim, dim),
            **({"bq": (q_dim,), "bk": (kv_dim,), "bv": (kv_dim,)} if self.qkv_bias else {}),
            **({"q_norm": (self.head_size,), "k_norm": (self.head_size,)} if self.qk_norm else {}),
            "wo": (dim, q_dim),
            "ffn_norm": (dim,),
            "w1": (hidden_dim, dim),
            "w3": (hidden_dim, dim),
            "w2": (dim, hidden_dim),
        }

    def rope_frequencies(self) -> np.ndarray:
        """(head_size / 2,): the angle by which each pair of a head turns from one position to the next."""
        divisors = self.rope_scaling.divisors(self.rope_theta, self.head_size) if self.rope_scaling else 1
        return (plain_frequencies(self.rope_theta, self.head_size) / divisors).astype(np.float32)

    def rope_magnitude(self) -> float:
        return self.rope_scaling.magnitude if self.rope_scaling else 1.0


@dataclass
class LayerWeights:
    """The names are those of Meta's checkpoints."""

    attention_norm: np.ndarray  # (dim,)
    wq: Matrix  # (n_heads * head_size, dim)
    wk: Matrix  # (n_kv_heads * head_size, dim)
    wv: Matrix  # (n_kv_heads * head_size, dim)
    wo: Matrix  # (dim, n_heads * head_size)
    ffn_norm: np.ndarray  # (dim,)
    w1: Matrix  # (hidden_dim, dim), the gate
    w3: Matrix  # (hidden_dim, dim), up
    w2: Matrix  # (dim, hidden_dim), down
    # Only where `Config` says so.
    bq: np.ndarray | None = None  # (n_heads * head_size,)
    bk: np.ndarray | None = None  # (n_kv_heads * head_size,)
    bv: np.ndarray | None = None  # (n_kv_heads * head_size,)
    q_norm: np.ndarray | None = None  # (head_size,)
    k_norm: np.ndarray | None = None  # (head_size,)


@dataclass
class TransformerWeights:
    token_embedding: Matrix  # (vocab_size, dim)
    layers: list[LayerWeights]
    final_norm: np.ndarray  # (dim,)
    classifier: Matrix  # (vocab_size, dim)

    @classmethod
    def from_tensors(cls, config: Config, tensors: dict[str, Any]) -> TransformerWeights:
        layers = [
            LayerWeights(**{name: tensors[f"layers.{index}.{name}"] for name in config.layer_shapes()})
            for index in range(config.n_layers)
        ]
        classifier = tensors["token_embedding" if config.tied_classifier else "classifier"]
        return cls(tensors["token_embedding"], layers, tensors["final_norm"], classifier)


@dataclass
class RunState:
    batch: Batch  # the tokens of this step
    kv_cache: KVCache  # all that the model remembers of earlier steps


def forward(g: Graph, config: Config, weights: TransformerWeights, state: RunState) -> Tensor:
    """From a batch of tokens to the logits of what follows them. Runs once, to record the graph."""
    x = g.embed(weights.token_embedding, state.batch)  # (tokens, dim)
    rotations = g.rotations(config.rope_frequencies(), config.rope_magnitude(), state.batch)

    for layer, cache in zip(weights.layers, state.kv_cache.layers, strict=True):
        # Attention: each token gathers from the tokens before it.
        h = g.rmsnorm(x, layer.attention_norm, config.norm_epsilon)
        q = g.matmul(h, layer.wq, layer.bq)  # (tokens, n_heads * head_size)
        k = g.matmul(h, layer.wk, layer.bk)  # (tokens, n_kv_heads * head_size)
        v = g.matmul(h, layer.wv, layer.bv)
        if layer.q_norm is not None and layer.k_norm is not None:
            q = g.rmsnorm(q, layer.q_norm, config.norm_epsilon)
            k = g.rmsnorm(k, layer.k_norm, config.norm_epsilon)
        q, k = g.rope(q, rotations), g.rope(k, rotations)
        h = g.attention(q, k, v, cache, state.batch)  # (tokens, n_heads * head_size)
        x = g.add(x, g.matmul(h, layer.wo))

        # Feed-forward: each token on its own.
        h = g.rmsnorm(x, layer.ffn_norm, config.norm_epsilon)
        h = g.swiglu(g.matmul(h, layer.w1), g.matmul(h, layer.w3))  # (tokens, hidden_dim)
        x = g.add(x, g.matmul(h, layer.w2))

    x = g.keep_wanted(x, state.batch)  # (wanted, dim): of a prompt, only the last token predicts
    x = g.rmsnorm(x, weights.final_norm, config.norm_epsilon)
    return g.matmul(x, weights.classifier)  # (wanted, vocab_size)
