"""Measuring how much each matrix's rounding errors change what the model predicts.

A probe runs the model with one group of matrices rounded coarsely: those of one role, in one band of layers.
All probes go through the layers side by side, so only one layer's weights are in memory.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Container

import numpy as np

from ..analysis.perplexity import kl_divergence
from ..convert.dtypes import encode
from ..convert.memory import load_tensors
from ..errors import Error
from ..formats.checkpoint import StoredTensor
from ..progress import Progress, no_progress
from ..quant.formats import BLOCK, Q8_0, padded_floats
from ..quant.tiles import Matrix, Weight
from ..sampling.logprobs import NOT_FINITE, log_softmax
from .parallel import one_blas_thread
from .stages import stacked, stages
from .sweep import Sweep

EXAGGERATION = 4  # of four bits' errors. Smaller ones would drown in the rounding of the activations
STRONG_DIRECTIONS = 8

type Group = tuple[str, int]  # a role and a band


def sensitivities(base: Sweep, names: list[str], progress: Progress) -> dict[str, float]:
    """For each matrix, its part of its probe's KL divergence. `base` has them in q8_0, and has not begun."""
    groups, config = defaultdict[Group, list[str]](list), base.outline.config
    depth = config.n_layers
    # Where the bands start. Late ones are short, since they are cheap to probe.
    bands = sorted({depth // 8, depth // 2, 3 * depth // 4, depth - 2, depth - 1})
    for name in names:
        *layer, role = name.split(".")
        groups[role, bisect_right(bands, int(layer[1])) if layer else 0].append(name)

    probes, pauses, end = dict[Group, Sweep](), base.outline.pauses, len(base.outline.nodes)
    for done, pause in enumerate(pauses):
        progress("probing", done, len(pauses))
        weights, before = base.weights_to(pause), base.fork()
        directions = _strong_directions(base, pause, weights)
        for group, members in groups.items():
            if (own := _coarse_weights(base, members, weights, directions)) or group in probes:
                probes.setdefault(group, before.fork()).run_to(pause, weights | own)
        base.run_to(pause, weights)

    weights, found = base.weights_to(end), dict[str, float]()
    directions = _strong_directions(base.fork(), end, weights)
    exact = [log_softmax(row) for text in base.logits(weights) for row in text]
    for group, members in groups.items():
        texts = probes.get(group, base).logits(weights | _coarse_weights(base, members, weights, directions))
        probed = (log_softmax(row) for text in texts for row in text)
        found |= dict.fromkeys(members, sum(map(kl_divergence, exact, probed, strict=True)) / len(members))
    progress("probing", len(pauses), len(pauses))
    return found


def _coarse_weights(
    base: Sweep, members: list[str], needed: Container[str], directions: dict[str, np.ndarray]
) -> dict[str, Weight]:
    """Those of a group that the coming stretch needs."""
    stored = {name: base.tensors[name] for name in members}
    if base.outline.config.tied_classifier and members == ["token_embedding"]:
        stored["classifier"] = stored["token_embedding"]
    coarse = {name: _coarse(x, directions.get(name)) for name, x in stored.items() if name in needed}
    with one_blas_thread():
        return load_tensors(coarse, no_progress)


def _strong_directions(sweep: Sweep, stop: int, weights: dict[str, Weight]) -> dict[str, np.ndarray]:
    """(directions, inputs) for each matrix up to that node, to whose input the sweep is run.

    A few directions hold much of some inputs' energy. Calibration keeps its errors out of those, so a probe
    that did not would spend bits where they are not needed.
    """
    found: dict[str, np.ndarray] = {}
    for stage in stages(sweep.outline.nodes):
        if sweep.done <= stage.start < stop:
            sweep.run_to(stage.start, weights)
            x = stacked(sweep.values, stage.input) * stage.emphasis(sweep.values)
            if not np.isfinite(x).all():
                raise Error(NOT_FINITE)
            _, mixes = np.linalg.eigh((x @ x.T).astype(np.float64))  # of tokens, which are fewer than inputs
            count = min(STRONG_DIRECTIONS, x.shape[1] // BLOCK)
            directions = np.linalg.qr(x.T @ mixes[:, ::-1][:, :count]).Q.T.astype(np.float32)
            readers = (getattr(node, role, None) for node in stage.nodes for role in ("weight", "w1", "w3"))
            found |= {matrix.name: directions for matrix in readers if isinstance(matrix, Matrix)}
    return found


def _coarse(tensor: StoredTensor, directions: np.ndarray | None) -> StoredTensor:
    def read(start: int, stop: int) -> np.ndarray:
        values = tensor.values(start, stop)
        blocks = padded_floats(values).reshape(-1, BLOCK)
        steps = abs(blocks).max(axis=1, keepdims=True) / 7.5 + 1e-30
        errors = (np.rint(blocks / steps) * steps - blocks).reshape(len(values), -1)[:, : tensor.columns]
        if directions is not None:
            errors -= errors @ directions.T @ directions
        return encode(values + EXAGGERATION * errors, Q8_0)

    return StoredTensor(tensor.shape, Q8_0, read)
