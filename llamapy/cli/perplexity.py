"""`llamapy perplexity`: how well a model predicts a text."""

from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict

from ..api import load
from .common import load_model, print_report, progress_bars, read_text


def main(options: Namespace) -> None:
    text = read_text(options.file)
    with ExitStack() as stack:
        model = stack.enter_context(load_model(options))
        progress, reference = stack.enter_context(progress_bars()), None
        if options.against:
            shared = {name: getattr(options, name) for name in ("tokenizer", "threads", "cache_memory")}
            reference = stack.enter_context(load(options.against, **shared, progress=progress))
        result = model.perplexity(text, options.context, options.chunks, reference, progress=progress)

    lines = {
        "perplexity": f"{result.perplexity:.4f} +/- {result.uncertainty:.4f}",
        "scored": f"{result.tokens:,} tokens in {result.chunks} chunk{'s' * (result.chunks > 1)}",
    }
    if reference:
        lines["reference's perplexity"] = f"{result.reference_perplexity:.4f}"
        lines["KL divergence"] = f"{result.kl_divergence:.6f}"
        lines["same top token"] = f"{result.same_top_token:.1%}"
    print_report(options, {key: value for key, value in asdict(result).items() if value is not None}, lines)
