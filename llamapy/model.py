"""LLaMA: its sizes, its weights, what changes as it runs, and the forward pass.

The arithmetic is done by `ops`. That may be `backends/reference.py`, which computes each operation at once:
then read `Tensor` and `Matrix` below as NumPy arrays. Or it is a `Graph`, which records them for the kernels.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from .errors import Error, check_fields
from .graph import Graph
from .graph.nodes import Tensor
from .graph.rope_scaling import RopeScaling
from .quant.tiles import Matrix


@dataclass(frozen=True)
class Config:
    dim: int  # width of a token's vector between layers
    hidden_dim: int  # width inside the feed-forward network
    n_layers: int
    n_heads: int  # query heads
    n_kv_heads: int  # key-value heads; each serves n_heads / n_kv_heads query heads
    head_size: int
    vocab_size: int
    seq_len: int  # the longest text, in tokens, that the model was trained on
    tied_classifier: bool  # the embedding table is also the classifier
    rope_theta: float = 10000.0  # the larger, the more slowly RoPE turns
    norm_epsilon: float = 1e-5  # keeps a norm from dividing by zero
    rope_scaling: RopeScaling | None = None  # slows RoPE down further, for long texts
    # The rest is for LLaMA's relatives, in `families/`.
    sliding_window: int | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    family: str = "llama"

    def __post_init__(self) -> None:
        check_fields(self)
        if self.rope_theta <= 1:
            raise Error(f"the RoPE base is {self.rope_theta}, but must be above 1")
        if self.rope_scaling and len(self.rope_scaling.table) not in (0, self.rope.head_size // 2):
            raise Error(f"the table of RoPE divisors does not fit heads of {self.rope.head_size}")
        if self.n_heads % self.n_kv_heads:
            raise Error(f"{self.n_kv_heads} key-value heads cannot serve {self.n_heads} query heads evenly")
        if self.head_size % 2:
            raise Error(f"the head size is {self.head_size}, but RoPE turns pairs and needs an even one")

    @property
    def rope(self) -> RopeConfig:
        return RopeConfig(self.rope_theta, self.head_size, self.rope_scaling)


@dataclass(frozen=True)
class RopeConfig:
    theta: float
    head_size: int
    scaling: RopeScaling | None = None

    def unscaled(self) -> np.ndarray:
        """(head_size / 2,): each pair's speed of turning, from 1 down to nearly 1 / theta."""
        return self.theta ** -(np.arange(0, self.head_size, 2) / self.head_size)

    def divisors(self) -> np.ndarray | int:
        return self.scaling.divisors(self.theta, self.unscaled()) if self.scaling else 1

    def frequencies(self) -> np.ndarray:
        """(head_size / 2,): the angle by which each pair of a head turns from one position to the next."""
        return (self.unscaled() / self.divisors()).astype(np.float32)

    def magnitude(self) -> Any:
        return self.scaling.magnitude if self.scaling else 1.0


@dataclass(frozen=True)
class LayerConfig:
    """A layer's own settings. In LLaMA, every layer has the same."""

    dim: int
    hidden_dim: int
    q_dim: int  # n_heads * head_size
    kv_dim: int  # n_kv_heads * head_size
    head_size: int
    norm_epsilon: float
    rope: RopeConfig
    window: int | None  # a token sees only this many positions. With None, it sees all before it
    model: Any  # the whole `Config`, to which other families add settings


@dataclass
class Layer:
    """One layer's weights, under the names that Meta gave them, and what it computes with them.

    After each weight's type comes its shape, in fields of `LayerConfig`. A matrix is (outputs, inputs).
    """

    config: LayerConfig
    attention_norm: Annotated[np.ndarray, "dim"]
    wq: Annotated[Matrix, "q_dim", "dim"]
    wk: Annotated[Matrix, "kv_dim", "dim"]
    wv: Annotated[Matrix, "kv_dim", "dim"]
    wo: Annotated[Matrix, "dim", "q_dim"]
    ffn_norm: Annotated[np.ndarray, "dim"]
    w1: Annotated[Matrix, "hidden_dim", "dim"]  # the gate
    w3: Annotated[Matrix, "hidden_dim", "dim"]  # up
    w2: Annotated[Matrix, "dim", "hidden_dim"]  # down

    def forward(self, ops: Graph, x: Tensor, rotations: Tensor, cache: Any) -> Tensor:
        """Each half reads a normed copy of x, which is (tokens, dim), and adds its result to x."""
        h = ops.rmsnorm(x, self.attention_norm, self.config.norm_epsilon)
        x = ops.add(x, self.attention(ops, h, rotations, cache))
        h = ops.rmsnorm(x, self.ffn_norm, self.config.norm_epsilon)
        return ops.add(x, self.feed_forward(ops, h))

    def attention(self, ops: Graph, h: Tensor, rotations: Tensor, cache: Any) -> Tensor:
        """Each token gathers from the tokens before it."""
        q, k, v = self.qkv(ops, h)
        q, k = ops.rope(q, rotations), ops.rope(k, rotations)
        h = ops.attention(q, k, v, cache)  # (tokens, q_dim)
        return ops.matmul(h, self.wo)  # (tokens, dim)

    def qkv(self, ops: Graph, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q = ops.matmul(h, self.wq)  # (tokens, q_dim): the query, what a token looks for
        k = ops.matmul(h, self.wk)  # (tokens, kv_dim): the key, what it can be found by
        v = ops.matmul(h, self.wv)  # (tokens, kv_dim): the value, what it hands over
        return q, k, v

    def feed_forward(self, ops: Graph, h: Tensor) -> Tensor:
        """Each token on its own."""
        h = ops.swiglu(ops.matmul(h, self.w1), ops.matmul(h, self.w3))  # (tokens, hidden_dim)
        return ops.matmul(h, self.w2)  # (tokens, dim)


@dataclass
class TransformerWeights:
    token_embedding: Matrix  # (vocab_size, dim)
    layers: list[Layer]
    final_norm: np.ndarray  # (dim,)
    classifier: Matrix  # (vocab_size, dim)


@dataclass
class RunState:
    tokens: Any  # (tokens,): the ids that this step reads
    positions: Any  # (tokens,): where each stands in its text, counted from 0
    wanted: Any  # (wanted,): the rows whose logits are needed. To go on with a text, that is the last
    kv_cache: list[Any]  # for each layer, the keys and values of the earlier steps' tokens


def forward(ops: Graph, config: Config, weights: TransformerWeights, state: RunState) -> Tensor:
    """From some tokens to logits: a score for each token of the vocabulary that might come next."""
    x = ops.embed(weights.token_embedding, state.tokens)  # (tokens, dim)
    rotations = layer_rotations(ops, weights.layers, state.positions)
    for layer, turns, cache in zip(weights.layers, rotations, state.kv_cache, strict=True):
        x = layer.forward(ops, x, turns, cache)
    return classify(ops, config, weights, ops.keep_wanted(x, state.wanted))


def layer_rotations(ops: Graph, layers: list[Layer], positions: Any) -> list[Tensor]:
    """Cosines and sines that tell attention where each token stands. In LLaMA, all layers share one set."""
    ropes = dict.fromkeys(layer.config.rope for layer in layers)
    rotations = {rope: ops.rotations(rope.frequencies(), rope.magnitude(), positions) for rope in ropes}
    return [rotations[layer.config.rope] for layer in layers]


def classify(ops: Graph, config: Config, weights: TransformerWeights, x: Tensor) -> Tensor:
    x = ops.rmsnorm(x, weights.final_norm, config.norm_epsilon)  # (wanted, dim)
    return ops.matmul(x, weights.classifier)  # (wanted, vocab_size)
