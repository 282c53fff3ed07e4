"""Calibration from end to end: get texts, round the layers, and measure the result on texts set aside."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..analysis.perplexity import Scorer, measure
from ..convert.dtypes import converted
from ..errors import Error
from ..families import FAMILIES
from ..formats.checkpoint import Checkpoint
from ..loading.resources import Footprint, choose_threads
from ..model import Config
from ..progress import Progress, no_progress
from ..quant.formats import Q4_0
from .layers import calibrate_layers
from .sweep import Outline, Sweep
from .texts import calibration_texts

TEXT_LENGTH = 512  # tokens
MAX_TEXTS, MIN_TEXTS = 128, 32
ACTIVATION_BYTES = 2 << 30  # a wide model gets fewer texts, to stay near this
HELD_OUT_EVERY = 16


@dataclass(frozen=True)
class Calibration:
    tokens: int  # that were calibrated on
    held_out_tokens: int  # that were not. The divergences from the source are means over these, in nats
    kl_divergence: float
    uncalibrated_kl_divergence: float


class Calibrator:
    """`model` has its final shapes and formats at once, and its final weights after `run`."""

    def __init__(self, source: Checkpoint, uncalibrated: Checkpoint) -> None:
        if not FAMILIES[source.config.family].input_scalers:
            raise Error(f"{source.config.family} models cannot be calibrated; leave out --calibrate")
        matrices = [name for name, tensor in uncalibrated.tensors.items() if tensor.format is Q4_0]
        if not any(name.startswith("layers.") for name in matrices):
            raise Error("this format holds none of the model's layers in q4_0; use --format bin to calibrate")
        if all(source.tensors[name].format is Q4_0 for name in matrices):
            raise Error("the source is q4_0 already; calibrate the model that it was made from")
        if source.config.seq_len < 4:
            raise Error(f"a context of {source.config.seq_len} tokens is too short to calibrate on")
        self._source, self._uncalibrated, self._tensors = source, uncalibrated, dict(uncalibrated.tensors)
        latest = {n: replace(x, read=partial(self._read, n), tiled=None) for n, x in self._tensors.items()}
        self.model = replace(uncalibrated, tensors=latest)

    def _read(self, name: str, start: int, stop: int) -> np.ndarray:
        return self._tensors[name].read(start, stop)

    def run(self, text: str | None, seed: int, progress: Progress) -> Calibration:
        config, stored = self._source.config, Footprint.of(self._source, None)
        length = min(TEXT_LENGTH, config.seq_len)
        texts = calibration_texts(self._source, text, _text_count(config, length), length, seed, progress)
        held_out = texts[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
        del texts[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]

        outline, exact = Outline(config), converted(self._source, stored.formats).tensors
        threads = choose_threads(None, stored.weight_bytes)
        calibrate_layers(outline, exact, self._tensors, texts, threads, progress)

        reference, scores = Sweep(outline, exact, held_out, threads), []
        for done, tensors in enumerate((self._tensors, self._uncalibrated.tensors)):
            progress("measuring", done, 2)
            scorer = _scorer(Sweep(outline, tensors, held_out, threads))
            scores.append(measure(held_out, scorer, _scorer(reference), no_progress))
        progress("measuring", 2, 2)
        return Calibration(len(texts) * length, scores[0].tokens, *(s.kl_divergence or 0.0 for s in scores))


def _text_count(config: Config, length: int) -> int:
    """Memory peaks before `w2`, with its input, the source's output there, and both models' `x`."""
    text_bytes = 4 * length * (config.hidden_dim + 3 * config.dim)
    return min(max(ACTIVATION_BYTES // text_bytes, MIN_TEXTS), MAX_TEXTS)


def _scorer(sweep: Sweep) -> Scorer:
    """It must be asked about the sweep's texts, in their order."""
    logits = sweep.logits()
    return lambda tokens, first: iter(next(logits)[first : len(tokens)])
