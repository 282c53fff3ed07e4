"""`python -m benchmarks.formats`: what each way to quantise loses, as a table for the docs."""

import inspect
import re
import shutil
import sys
import tarfile
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import llamapy
from llamapy.analysis.perplexity import cut_into_windows, measure
from llamapy.analysis.scoring import logit_rows
from llamapy.progress import no_progress

from .files import FOLDER, Files, llama_quantize

CONTEXT = 512
CHUNKS = {"135M": 20, "1.7B": 6, "Granite MoE": 6}


def models(files: Files, size: str) -> dict[str, Callable[[], Path]]:
    """Each is made when it is called for."""
    source = files.gguf(size, "BF16")

    def ours(dtype: str, calibrate: bool = False) -> Callable[[], Path]:
        name = f"{size}-{'calibrated' if calibrate else 'ours'}-{dtype}.gguf"
        return partial(files.made, name, _export, source, dtype, calibrate)

    found = {"`bf16`, the source": lambda: source, "`q8_0`": ours("q8_0")}
    for dtype in "q6_k", "q5_k_m", "q4_k_m", "iq4_xs", "q4_0":
        kind, is_four_bits = dtype.upper(), "4" in dtype
        if is_four_bits:
            found[f"`{dtype} --calibrate`"] = ours(dtype, calibrate=True)
            found[f"llama.cpp's {kind}, importance matrix"] = partial(files.weighted, size, kind)
        found[f"`{dtype}`"] = ours(dtype)
        found[f"llama.cpp's {kind}"] = partial(
            files.made, f"{size}-{kind}.gguf", llama_quantize, source, kind
        )
    return found


def _export(path: Path, source: Path, dtype: str, calibrate: bool) -> None:
    llamapy.export(source, path, dtype, format="gguf", force=True, calibrate=calibrate)


def rows(files: Files, size: str, wikitext: str, only: str) -> Iterator[str]:
    paths = {name: make() for name, make in models(files, size).items() if re.search(only, f"{size}: {name}")}
    source, texts = llamapy.load(files.gguf(size, "BF16")), (wikitext, inspect.getsource(tarfile))
    kinds = [cut_into_windows(source.tokenizer, text, CONTEXT, CHUNKS[size]) for text in texts]
    known = cache(lambda tokens, first: list(logit_rows(source.engine, list(tokens), first)))

    def reference(tokens: list[int], first: int) -> Iterator:
        return iter(known(tuple(tokens), first))

    for name, path in paths.items():
        with llamapy.load(path) as model:
            scorer = reference if "source" in name else partial(logit_rows, model.engine)
            scores = [measure(windows, scorer, reference, no_progress) for windows in kinds]
        cells = [size, name, f"{path.stat().st_size / 1e6:,.1f}", f"{scores[0].perplexity:.2f}"]
        yield f"| {' | '.join(cells + [f'{score.kl_divergence:.4f}' for score in scores])} |"


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.formats", description=__doc__)
    parser.add_argument("wikitext", type=Path, metavar="FILE", help="WikiText-2's wiki.test.raw")
    parser.add_argument("--sizes", nargs="+", default=CHUNKS, choices=CHUNKS)
    parser.add_argument("--only", default="", metavar="REGEX", help="rows, matched in `model: format`")
    parser.add_argument("--models", type=Path, default=FOLDER, metavar="FOLDER")
    options = parser.parse_args()
    if not (shutil.which("llama-imatrix") and shutil.which("llama-quantize")):
        sys.exit("llama.cpp's llama-imatrix and llama-quantize must be on the PATH")
    wikitext = options.wikitext.read_text(encoding="utf-8-sig")
    print("| Model | Format | MB | Perplexity | KL, prose | KL, code |")
    print("|---|---|" + "--:|" * 4)
    for size in options.sizes:
        for line in rows(Files(options.models), size, wikitext, options.only):
            print(line, flush=True)


if __name__ == "__main__":
    main()
