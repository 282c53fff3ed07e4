"""LLaMA in PyTorch. Its state dict and `ModelArgs` are llama2.c's, so it loads that project's checkpoints.

`forward` in `llamapy/model.py` is the same computation, and `compare.py` sets the two side by side.
`train.py` trains it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass
class ModelArgs:
    dim: int = 4096
    n_layers: int = 32
    n_heads: int = 32
    n_kv_heads: int | None = None  # default: n_heads
    vocab_size: int = 32000
    hidden_dim: int | None = None  # default: 8/3 of dim, rounded up to `multiple_of`
    multiple_of: int = 256
    norm_eps: float = 1e-5
    max_seq_len: int = 2048
    dropout: float = 0.0  # recorded by training, and not applied here


class Attention(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.head_size = args.dim // args.n_heads
        kv_dim = (args.n_kv_heads or args.n_heads) * self.head_size
        self.wq = nn.Linear(args.dim, args.dim, bias=False)
        self.wk = nn.Linear(args.dim, kv_dim, bias=False)
        self.wv = nn.Linear(args.dim, kv_dim, bias=False)
        self.wo = nn.Linear(args.dim, args.dim, bias=False)

    def forward(self, x: Tensor, rotations: Tensor) -> Tensor:
        # Each is (batch, heads, tokens, head_size).
        q, k, v = (
            w(x).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for w in (self.wq, self.wk, self.wv)
        )
        q, k = rope(q, rotations), rope(k, rotations)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.wo(heads.transpose(1, 2).flatten(2))


def rope(x: Tensor, rotations: Tensor) -> Tensor:
    """Take each pair (2j, 2j + 1) as a complex number, and turn it by multiplying."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2).type_as(x)


class FeedForward(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        hidden_dim = args.hidden_dim or -(-(8 * args.dim // 3) // args.multiple_of) * args.multiple_of
        self.w1 = nn.Linear(args.dim, hidden_dim, bias=False)  # the gate
        self.w2 = nn.Linear(hidden_dim, args.dim, bias=False)  # down
        self.w3 = nn.Linear(args.dim, hidden_dim, bias=False)  # up

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(functional.silu(self.w1(x)) * self.w3(x))


class Layer(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.attention, self.feed_forward = Attention(args), FeedForward(args)
        self.attention_norm = nn.RMSNorm(args.dim, args.norm_eps)
        self.ffn_norm = nn.RMSNorm(args.dim, args.norm_eps)

    def forward(self, x: Tensor, rotations: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotations)
        return x + self.feed_forward(self.ffn_norm(x))


class Transformer(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.tok_embeddings = nn.Embedding(args.vocab_size, args.dim)
        self.layers = nn.ModuleList(Layer(args) for _ in range(args.n_layers))
        self.norm = nn.RMSNorm(args.dim, args.norm_eps)
        # A weight of its own, so that an untied checkpoint keeps both. A tied one stores its table twice.
        self.output = nn.Linear(args.dim, args.vocab_size, bias=False)
        head_size = args.dim // args.n_heads
        self.frequencies = 10000.0 ** -(torch.arange(0, head_size, 2) / head_size)  # (head_size / 2,)

    def forward(self, tokens: Tensor) -> Tensor:
        """(batch, tokens) ids to (batch, tokens, vocab_size) logits."""
        angles = torch.outer(torch.arange(tokens.shape[1]), self.frequencies).to(tokens.device)
        rotations = torch.polar(torch.ones_like(angles), angles)  # (tokens, head_size / 2), complex
        x = self.tok_embeddings(tokens)  # (batch, tokens, dim)
        for layer in self.layers:
            x = layer(x, rotations)
        return self.output(self.norm(x))
