"""`python -m benchmarks.formats`: what each weight format loses and gains, as a table for the docs."""

import inspect
import json
import shutil
import subprocess
import sys
import tarfile
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import llamapy
from llamapy.analysis.perplexity import cut_into_windows, measure
from llamapy.analysis.scoring import logit_rows
from llamapy.backends.cpu.machine import usable_cores
from llamapy.calibration.calibrator import MAX_TEXTS, TEXT_LENGTH
from llamapy.calibration.texts import calibration_texts
from llamapy.chat.conversation import Message
from llamapy.formats.locate import open_checkpoint
from llamapy.progress import no_progress

from . import engines
from .files import FOLDER, Files, hub_id
from .texts import TASKS
from .turns import Arena, Entrant, Row

CONTEXT, CHUNKS, ROUNDS = 512, 20, 9


def models(files: Files, size: str) -> dict[str, Path]:
    source = files.gguf(size, "BF16")

    def made(name: str, make: Callable[..., None], *arguments: object) -> Path:
        return files.made(f"{size}-{name}.gguf", make, *arguments)

    importance = made("importance", _importance, source)
    return {
        "`bf16`, the source": source,
        "`q8_0`": made("ours-q8_0", _export, size, "q8_0", False),
        "`q4_0 --calibrate`": made("calibrated", _export, size, "q4_0", True),
        "`q4_0`": made("ours-q4_0", _export, size, "q4_0", False),
        "llama.cpp's Q4_K_M": made("Q4_K_M", _quantize, source, "Q4_K_M"),
        "llama.cpp's Q4_0, importance matrix": made(
            "weighted", _quantize, source, "Q4_0", "--imatrix", importance
        ),
        "llama.cpp's Q4_0": made("Q4_0", _quantize, source, "Q4_0"),
    }


def _export(path: Path, size: str, dtype: str, calibrate: bool) -> None:
    llamapy.export(hub_id(size), path, dtype, format="gguf", force=True, calibrate=calibrate)


def _quantize(path: Path, source: Path, kind: str, *options: str) -> None:
    subprocess.run(["llama-quantize", *options, source, path, kind], check=True, capture_output=True)


def _importance(path: Path, source: Path) -> None:
    """From the text that calibration gets, so that only the methods differ."""
    model = open_checkpoint(source, None, no_progress)
    texts = calibration_texts(model, None, MAX_TEXTS, TEXT_LENGTH, 0, no_progress)
    with TemporaryDirectory() as folder:
        text, output = Path(folder, "text"), Path(folder, "importance.gguf")
        text.write_text("\n".join(map(model.tokenizer.decode, texts)), encoding="utf-8")
        command = f"llama-imatrix -c {TEXT_LENGTH} --no-ppl -m".split()
        subprocess.run([*command, source, "-f", text, "-o", output], check=True, capture_output=True)
        shutil.move(output, path)


def _chats(path: Path) -> None:
    """As tokens, which all sizes share. The largest model writes the replies."""
    with llamapy.load(hub_id("1.7B"), quantize="q8_0") as model:
        chats: list[list[Message]] = [
            [{"role": "user", "content": task}] for tasks in TASKS.values() for task in tasks
        ]
        replies = model.chat(chats, 256, temperature=0)
        whole = [model.chat_tokens(chat) + reply.tokens for chat, reply in zip(chats, replies, strict=True)]
    path.write_text(json.dumps(whole))


def rows(files: Files, size: str, wikitext: str) -> list[str]:
    paths, chats = models(files, size), json.loads(files.made("chats.json", _chats).read_text())
    opened = {name: partial(engines.Llamapy, path, usable_cores()) for name, path in paths.items()}
    entrants = [Entrant(name, partial(engines.decode, one, 1, 8, 64)) for name, one in opened.items()]
    with closing(Arena()) as arena:
        rates = arena.measure(Row("formats", "Decode", size, entrants), ROUNDS)

    source, lines = llamapy.load(files.gguf(size, "BF16")), []
    texts = wikitext, inspect.getsource(tarfile)
    kinds = [*(cut_into_windows(source.tokenizer, text, CONTEXT, CHUNKS) for text in texts), chats]
    known = cache(lambda tokens, first: list(logit_rows(source.engine, list(tokens), first)))
    for name, path in paths.items():
        with llamapy.load(path) as model:
            scorers = (
                partial(logit_rows, model.engine),
                lambda tokens, first: iter(known(tuple(tokens), first)),
            )
            scores = [measure(windows, *scorers, no_progress) for windows in kinds]
        cells = [size, name, f"{path.stat().st_size / 1e6:,.1f}", f"{median(rates[name]):.0f}"]
        cells += [f"{scores[0].perplexity:.2f}", *(f"{score.kl_divergence:.3f}" for score in scores)]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.formats", description=__doc__)
    parser.add_argument("wikitext", type=Path, metavar="FILE", help="WikiText-2's wiki.test.raw")
    parser.add_argument("--sizes", nargs="+", default=["135M", "360M"], choices=["135M", "360M", "1.7B"])
    parser.add_argument("--models", type=Path, default=FOLDER, metavar="FOLDER")
    options = parser.parse_args()
    if not (shutil.which("llama-imatrix") and shutil.which("llama-quantize")):
        sys.exit("llama.cpp's llama-imatrix and llama-quantize must be on the PATH")
    wikitext = options.wikitext.read_text(encoding="utf-8-sig")
    print("| Model | Format | MB | Decode, tokens/s | Perplexity | KL, prose | KL, code | KL, chat |")
    print("|---|---|" + "--:|" * 6)
    for size in options.sizes:
        print(*rows(Files(options.models), size, wikitext), sep="\n", flush=True)


if __name__ == "__main__":
    main()
