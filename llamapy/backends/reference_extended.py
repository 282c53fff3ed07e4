"""All of `reference.py`, and the operations that only LLaMA's successors have."""

import numpy as np

from .reference import *  # noqa: F403
from .reference import Array, KeysAndValues, attention_scores, matmul, mix, softmax, swiglu


def scale(x: Array, factor: float | Array) -> Array:
    """Multiply by one number."""
    return x * factor


def scale_by_position(x: Array, strength: float, period: int, positions: list[int]) -> Array:
    """Let rows grow slowly, a step for each period of the text."""
    periods = np.array(positions)[:, None] // period
    return x * (1 + strength * np.log1p(periods, dtype=np.float32))


def softcap(x: Array, cap: float) -> Array:
    """Leave small numbers as they are, and bend large ones to stay within the cap."""
    return np.where(np.isfinite(x), cap * np.tanh(x / cap), np.nan)  # an overflow must still show


def geglu(gate: Array, up: Array) -> Array:
    """As `swiglu`, with GELU's slightly steeper curve."""
    return gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up


def clamped_swiglu(gate: Array, up: Array) -> Array:
    """gpt-oss's form of `swiglu`."""
    gate, up = np.minimum(gate, 7), up.clip(-7, 7)
    with np.errstate(over="ignore"):
        return gate / (1 + np.exp(-1.702 * gate)) * (up + 1)


GATES = {gate.__name__: gate for gate in (swiglu, geglu, clamped_swiglu)}


def columns(x: Array, start: int, stop: int) -> Array:
    """A part of each row."""
    return x[:, start:stop]


def unpair(x: Array, head_size: int) -> Array:
    """In each head, the even places and then the odd ones. This undoes the order that `rope` wants."""
    return x.reshape(len(x), x.shape[1] // head_size, head_size // 2, 2).swapaxes(2, 3).reshape(x.shape)


def sink_attention(q: Array, k: Array, v: Array, cache: KeysAndValues, sinks: Array) -> Array:
    """As `attention`, but each head has one more score, with no value. So a head can take almost nothing."""
    cache.append(k, v)
    return mix(beside_sinks(attention_scores(q, cache.keys, cache.window), sinks), cache.values)


def beside_sinks(scores: Array, sinks: Array) -> Array:
    """The softmax of (heads, tokens, tokens so far), in which the (heads,) sinks take their share."""
    sinks = np.broadcast_to(sinks[:, None, None], (*scores.shape[:2], 1))
    return softmax(np.concatenate([scores, sinks], axis=-1))[..., :-1]


def shared_attention(q: Array, cache: KeysAndValues) -> Array:
    """As `attention`, over a cache to which an earlier layer has already added these tokens."""
    return mix(softmax(attention_scores(q, cache.keys, cache.window)), cache.values)


def route(logits: Array, count: int, normalize: bool = True, scales: Array | None = None) -> Array:
    """Choose each token's best experts: (tokens, 2 * count), their numbers and then their weights."""
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, :count]
    weights = np.take_along_axis(softmax(logits), chosen, axis=1)
    weights = weights / weights.sum(axis=1, keepdims=True) if normalize else weights
    return np.hstack([chosen, weights if scales is None else weights * scales[chosen]], dtype=np.float32)


def experts(
    x: Array,
    routes: Array,
    w1: Array,
    w3: Array,
    w2: Array,
    gate: str = "swiglu",
    b1: Array | None = None,
    b3: Array | None = None,
    b2: Array | None = None,
) -> Array:
    """Each expert is a small feed-forward network. A token gets the weighted sum of those that it chose."""

    def product(h: Array, weight: Array, bias: Array | None, expert: int) -> Array:
        return matmul(h, weight[expert], None if bias is None else bias.reshape(len(weight), -1)[expert])

    chosen, weights = np.hsplit(routes, 2)  # each (tokens, count)
    results = np.zeros((*chosen.shape, x.shape[1]), np.float32)  # (tokens, count, dim)
    for expert in np.unique(chosen).astype(int):  # each one's weights are read once, for all its tokens
        tokens, ranks = np.nonzero(chosen == expert)
        h = GATES[gate](product(x[tokens], w1, b1, expert), product(x[tokens], w3, b3, expert))
        results[tokens, ranks] = product(h, w2, b2, expert)
    return (results * weights[:, :, None]).sum(axis=1)
