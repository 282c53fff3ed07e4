"""The models that are timed, made on first use."""

import shutil
import struct
import subprocess
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from . import engines
from .turns import new_process

FOLDER = Path(__file__).parents[1] / "models" / "bench"
# dim, hidden_dim, layers, heads, KV heads, vocabulary, context
LLAMA2C_SHAPES = {"15M": (288, 768, 6, 6, 6, 32000, 256), "110M": (768, 2048, 12, 12, 12, 32000, 1024)}


TRAINED = {"Granite MoE": "ibm-granite/granite-3.1-1b-a400m-instruct", "SmolLM3": "HuggingFaceTB/SmolLM3-3B"}
RANDOM = "Qwen3 MoE", "Gemma 3 1B"


def hub_id(size: str) -> str:
    return TRAINED.get(size) or f"HuggingFaceTB/SmolLM2-{size}-Instruct"


class Files:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        folder.mkdir(parents=True, exist_ok=True)

    def gguf(self, size: str, kind: str) -> Path:
        """A size of SmolLM2-Instruct, or another model. llama.cpp quantises it, as it does for its users."""
        if size in RANDOM:
            source = self.made(f"{size}-Q8_0.gguf", _random_gguf, size)
            return self.made(f"{size}-{kind}.gguf", engines.quantize, source, kind)
        if kind in ("BF16", "F32"):
            return self.made(f"{size}-{kind}.gguf", _export, size, "gguf", kind.lower())
        return self.made(f"{size}-{kind}.gguf", engines.quantize, self.gguf(size, "BF16"), kind)

    def weighted(self, size: str, kind: str) -> Path:
        """From `llama-quantize`, with an importance matrix."""
        importance = self.made(f"{size}-importance.gguf", _importance, size, self.gguf(size, "Q8_0"))
        arguments = self.gguf(size, "BF16"), kind, "--imatrix", importance
        return self.made(f"{size}-weighted-{kind}.gguf", llama_quantize, *arguments)

    def bin(self, size: str) -> Path:
        return self.made(f"{size}-q8_0.bin", _export, size, "bin", "q8_0")

    def llama2c(self, shape: str) -> tuple[Path, Path]:
        """A model with random weights, and a tokenizer for it."""
        return self.made(f"{shape}.bin", _random_llama2c, shape), self.made("tokenizer.bin", _tokenizer)

    def made(self, name: str, make: Callable[..., None], *arguments: object) -> Path:
        path, partial = self.folder / name, self.folder / f"{name}.partial"
        if not path.exists():
            print(f"making {path}", flush=True)
            with new_process() as process:  # its memory would count towards every later process's peak
                process.submit(make, partial, *arguments).result()
            partial.replace(path)
        return path


def _export(path: Path, size: str, format: str, dtype: str) -> None:
    import llamapy

    llamapy.export(hub_id(size), path, dtype, format=format, force=True)


def llama_quantize(path: Path, source: Path, kind: str, *options: str) -> None:
    subprocess.run(["llama-quantize", *options, source, path, kind], check=True, capture_output=True)


def _importance(path: Path, size: str, model: Path) -> None:
    """From text that the model writes as it does for calibration, and no less, so only methods differ."""
    from llamapy.calibration.calibrator import text_count
    from llamapy.calibration.texts import calibration_texts
    from llamapy.formats.locate import open_checkpoint
    from llamapy.progress import no_progress

    source = open_checkpoint(hub_id(size))
    texts = calibration_texts(source, None, max(text_count(source) // 2, 28), 512, 0, no_progress)
    with TemporaryDirectory() as folder:
        text, output = Path(folder, "text"), Path(folder, "importance.gguf")
        text.write_text("\n".join(map(source.tokenizer.decode, texts)), encoding="utf-8")
        command = ["llama-imatrix", "-c", "512", "--no-ppl", "-m", str(model)]
        subprocess.run([*command, "-f", text, "-o", output], check=True, capture_output=True)
        shutil.move(output, path)


def _random_llama2c(path: Path, shape: str) -> None:
    import numpy as np

    dim, hidden_dim, layers, heads, _, vocabulary, context = header = LLAMA2C_SHAPES[shape]
    layer = 2 * dim + 4 * dim * dim + 3 * dim * hidden_dim
    count = vocabulary * dim + layers * layer + dim + context * dim // heads
    weights = np.random.default_rng(0).standard_normal(count, np.float32) / 20
    path.write_bytes(struct.pack("<7i", *header) + weights.tobytes())


def _tokenizer(path: Path) -> None:
    from .random_models import numbered_tokens

    path.write_bytes(numbered_tokens(32000))


def _random_gguf(path: Path, shape: str) -> None:
    from llamapy.convert.memory import made_in_order
    from llamapy.formats.gguf.writer import write
    from llamapy.quant.formats import Q8_0

    from .random_models import SHAPES, random_checkpoint

    with path.open("wb") as file:
        file.writelines(part.data for part in made_in_order(write(random_checkpoint(SHAPES[shape], Q8_0))))
