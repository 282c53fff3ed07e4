"""Calibration from end to end: get texts, choose formats, round, and measure on texts set aside."""

from dataclasses import dataclass, replace
from typing import IO

from ..analysis.perplexity import Scorer, measure
from ..convert.dtypes import choose_formats, converted
from ..errors import Error
from ..formats.checkpoint import Checkpoint, Tensors
from ..formats.naming import fused_in_gguf
from ..loading.resources import Footprint, at_context, choose_threads
from ..progress import Progress, no_progress
from ..quant.formats import Format
from ..quant.recipes import MIXES
from ..quant.scales import SEARCHES
from .allocation import allocate
from .layers import calibrate_layers
from .sensitivity import sensitivities
from .spill import Spill
from .sweep import Outline, Sweep
from .texts import calibration_texts

TEXT_LENGTH = 256  # tokens
MAX_TEXTS, MIN_TEXTS = 128, 40
WORK = 27.2e9  # texts times the bytes that a token reads in q8_0: a large model gets fewer texts
HELD_OUT_EVERY = 16
PROBE_TEXTS, PROBE_LENGTH = 4, 96


@dataclass(frozen=True)
class Calibration:
    tokens: int  # that were calibrated on
    held_out_tokens: int  # that were not. The divergences from the source are means over these, in nats
    kl_divergence: float
    uncalibrated_kl_divergence: float


def check_calibratable(source: Checkpoint, plain: Checkpoint) -> None:
    """`plain` is the model as it would be written without calibration."""
    matrices = [name for name, tensor in plain.tensors.items() if tensor.format in SEARCHES]
    if not any(name.startswith("layers.") for name in matrices):
        raise Error("this format holds none of the model's layers quantised; use --format bin to calibrate")
    if all(source.tensors[name].format is plain.tensors[name].format for name in matrices):
        raise Error("the source has this dtype already; calibrate the model that it was made from")
    if source.config.seq_len < 4:
        raise Error(f"a context of {source.config.seq_len} tokens is too short to calibrate on")


def text_count(source: Checkpoint) -> int:
    return min(max(int(WORK // Footprint.of(source, "q8_0").bytes_per_token), MIN_TEXTS), MAX_TEXTS)


def calibrated(
    source: Checkpoint,
    plain: Checkpoint,
    dtype: str,
    text: str | None,
    seed: int,
    scratch: IO[bytes],
    progress: Progress,
) -> tuple[Checkpoint, Calibration]:
    """The model in no more bytes than `plain`. Its matrices are read from the `scratch` file."""
    length = min(TEXT_LENGTH, source.config.seq_len)
    outline = Outline(at_context(source, length).config)
    texts = calibration_texts(source, text, text_count(source), length, seed, progress)
    held_out = texts[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
    del texts[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
    threads = choose_threads(None, sum(x.format.nbytes(x.shape) for x in source.tensors.values()))

    def sweep(tensors: Tensors, texts: list[list[int]]) -> Sweep:
        return Sweep(outline, tensors, texts, threads)

    def in_formats(formats: dict[str, Format]) -> Tensors:
        return converted(source, formats).tensors

    # Eight bits are far finer than the result, and run twice as fast as floats.
    exact, nearly_exact = (in_formats(choose_formats(source, dtype)) for dtype in (None, "q8_0"))
    mix = choose_formats(source, dtype, calibrated=True)
    formats = {name: mix[name] if x.format in SEARCHES else x.format for name, x in plain.tensors.items()}
    if dtype in MIXES and dtype != "q6_k":  # that one has no bytes to move
        together = [names for names in fused_in_gguf(source.config) if formats[names[0]] in SEARCHES]
        starts = [tokens[:PROBE_LENGTH] for tokens in texts[:PROBE_TEXTS]]
        found = sensitivities(sweep(nearly_exact, starts), [name for x in together for name in x], progress)
        formats = formats | allocate(in_formats(formats), MIXES[dtype], together, found)
    rounded = in_formats(formats)
    calibrate_layers(
        source.tensors, sweep(nearly_exact, texts), sweep(rounded, texts), Spill(scratch), progress
    )

    reference, scores = sweep(exact, held_out), []
    for done, tensors in enumerate((rounded, plain.tensors)):
        progress("measuring", done, 2)
        scores.append(measure(held_out, _scorer(sweep(tensors, held_out)), _scorer(reference), no_progress))
    progress("measuring", 2, 2)
    report = Calibration(len(texts) * length, scores[0].tokens, *(s.kl_divergence or 0.0 for s in scores))
    return replace(plain, tensors=rounded), report


def _scorer(sweep: Sweep) -> Scorer:
    """It must be asked about the sweep's texts, in their order."""
    logits = sweep.logits()
    return lambda tokens, first: iter(next(logits)[first : len(tokens)])
