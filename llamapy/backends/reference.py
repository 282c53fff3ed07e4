"""What each operation computes, in NumPy. The fast kernels are tested against these definitions.

Arrays are float32, with a row for each token. A row of queries, keys or values is several heads, side by
side, so `x.reshape(len(x), -1, head_size)` is (tokens, heads, head_size).
"""

from dataclasses import dataclass

import numpy as np

type Array = np.ndarray


def embed(table: Array, tokens: list[int]) -> Array:
    """Each token's row of the table: (vocab_size, dim) gives (tokens, dim)."""
    return table[tokens]


def rmsnorm(x: Array, weight: Array, epsilon: float) -> Array:
    """Scale each row to a root mean square of 1, and multiply it by the weight.

    If the weight is only as long as a head, each head is scaled on its own.
    """
    parts = x.reshape(len(x), x.shape[1] // len(weight), len(weight))
    size = np.sqrt((parts**2).mean(axis=-1, keepdims=True) + epsilon)
    return (parts / size * weight).reshape(x.shape)


def matmul(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """Each output is a weighted sum of all inputs. x is (tokens, inputs), and weight (outputs, inputs)."""
    return x @ weight.T if bias is None else x @ weight.T + bias


def add(a: Array, b: Array) -> Array:
    """The sum of two arrays of one shape."""
    return a + b


def swiglu(gate: Array, up: Array) -> Array:
    """Let `up` through where the gate is large, and shut it out where the gate is negative."""
    with np.errstate(over="ignore"):  # exp may give infinity, and dividing by that rightly gives 0
        return gate / (1 + np.exp(-gate)) * up


def rotations(frequencies: Array, magnitude: float | Array, positions: list[int]) -> Array:
    """(tokens, head_size): a cosine and a sine for each pair of a head, of position * frequency."""
    angles = np.outer(np.array(positions, np.float32), frequencies)  # (tokens, head_size / 2)
    return magnitude * np.stack([np.cos(angles), np.sin(angles)], axis=-1).reshape(len(angles), -1)


def rope(x: Array, rotations: Array) -> Array:
    """Take each two neighbours in a head as a point (a, b), and turn it by that pair's angle."""
    heads = x.reshape(len(x), -1, rotations.shape[1])
    a, b = heads[:, :, 0::2], heads[:, :, 1::2]  # (tokens, heads, head_size / 2)
    cos, sin = rotations[:, None, 0::2], rotations[:, None, 1::2]  # the same for every head
    return np.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).reshape(x.shape)


def softmax(scores: Array) -> Array:
    """Make each row positive, with a sum of 1. The larger a score, the larger its share."""
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))  # subtracting only prevents overflow
    return weights / weights.sum(axis=-1, keepdims=True)


@dataclass
class KeysAndValues:
    """One layer's KV cache. Both arrays are (tokens so far, kv_heads, head_size)."""

    keys: Array
    values: Array
    window: int | None = None  # a token sees only this many tokens, itself included

    @classmethod
    def empty(cls, kv_heads: int, head_size: int, window: int | None = None) -> KeysAndValues:
        nothing = np.zeros((0, kv_heads, head_size), np.float32)
        return cls(nothing, nothing, window)

    def append(self, k: Array, v: Array) -> None:
        self.keys = np.concatenate([self.keys, k.reshape(-1, *self.keys.shape[1:])])
        self.values = np.concatenate([self.values, v.reshape(-1, *self.values.shape[1:])])


def attention(q: Array, k: Array, v: Array, cache: KeysAndValues) -> Array:
    """Add k and v to the cache. Then give each token a mix of the values of all tokens up to itself."""
    cache.append(k, v)
    return mix(softmax(attention_scores(q, cache.keys, cache.window)), cache.values)


def attention_scores(q: Array, keys: Array, window: int | None = None) -> Array:
    """(heads, tokens, tokens so far): how well each of the newest tokens' queries fits each key."""
    so_far, _, head_size = keys.shape
    queries = q.reshape(len(q), -1, head_size).swapaxes(0, 1)  # (heads, tokens, head_size)
    scores = queries @ by_query_head(keys, len(queries)).swapaxes(1, 2) / head_size**0.5
    distance = np.arange(so_far - len(q), so_far)[:, None] - np.arange(so_far)  # how far back each key lies
    visible = (distance >= 0) & (distance < (window or so_far))  # no token sees the ones after it
    return np.where(visible, scores, -np.inf)


def mix(weights: Array, values: Array) -> Array:
    """Each head's weighted sum of the values. The weights are (heads, tokens, tokens so far)."""
    mixed = weights @ by_query_head(values, len(weights))  # (heads, tokens, head_size)
    return mixed.swapaxes(0, 1).reshape(weights.shape[1], -1)


def by_query_head(cached: Array, heads: int) -> Array:
    """(heads, tokens so far, head_size). Neighbouring query heads share one head of keys or values."""
    return cached.swapaxes(0, 1).repeat(heads // cached.shape[1], axis=0)


def keep_wanted(x: Array, wanted: list[int]) -> Array:
    """The rows whose logits are needed."""
    return x[wanted]
