"""Measuring how much each matrix's rounding errors change what the model predicts.

A probe runs the model with one group of matrices rounded coarsely: those of one role, in one band of layers.
All probes go through the layers side by side, so only one layer's weights are in memory.
"""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import replace

import numpy as np

from ..progress import Progress
from ..quant.formats import Q8_0
from ..quant.tiles import Matrix, Weight
from .sweep import Sweep

BANDS = 1 / 8, 1 / 2, 7 / 8  # where they start, as shares of the depth. The first and last layers differ most
# Seven levels, for q8_0's bytes. With more, the effect would drown in the rounding of the activations.
_COARSE = (np.rint((np.arange(256) - 128) / 42) * 42 + 128).astype(np.uint8)


def sensitivities(base: Sweep, names: list[str], progress: Progress) -> dict[str, float]:
    """For each matrix, its part of its probe's KL divergence. `base` has them in q8_0, and has not begun."""
    groups, config = defaultdict[tuple[str, int], list[str]](list), base.outline.config
    for name in names:
        *layer, role = name.split(".")
        groups[role, bisect_right(BANDS, int(layer[1]) / config.n_layers) if layer else 0].append(name)

    def spoilt(members: list[str], weights: dict[str, Weight]) -> dict[str, Weight]:
        tied = ["classifier"] * (config.tied_classifier and members == ["token_embedding"])
        return {name: _coarse(x) for name in members + tied if isinstance(x := weights.get(name), Matrix)}

    probes, pauses = dict[tuple[str, int], Sweep](), base.outline.pauses
    for done, pause in enumerate(pauses):
        progress("probing", done, len(pauses))
        weights = base.weights_to(pause)
        for group, members in groups.items():
            if (own := spoilt(members, weights)) or group in probes:
                probes.setdefault(group, base.fork()).run_to(pause, weights | own)
        base.run_to(pause, weights)

    weights, found = base.weights_to(len(base.outline.nodes)), dict[str, float]()
    exact = [_log_softmax(logits) for logits in base.logits(weights)]
    for group, members in groups.items():
        pairs = zip(exact, probes.get(group, base).logits(weights | spoilt(members, weights)), strict=True)
        divergence = sum(float((np.exp(p) * (p - _log_softmax(logits))).sum()) for p, logits in pairs)
        found |= dict.fromkeys(members, divergence / len(members))
    progress("probing", len(pauses), len(pauses))
    return found


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    from scipy.special import log_softmax

    return log_softmax(logits, axis=1)


def _coarse(matrix: Matrix) -> Matrix:
    blocks = matrix.data.view(np.uint8).reshape(-1, Q8_0.block.itemsize).copy()
    codes = blocks[:, : Q8_0.block["codes"].itemsize]
    for start in range(0, len(codes), 256):  # `take` makes eight bytes of each index
        codes[start : start + 256] = _COARSE.take(codes[start : start + 256])
    return replace(matrix, data=blocks.ravel())
