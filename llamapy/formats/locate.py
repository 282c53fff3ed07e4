"""From what a user typed to the reader for it. Files are told apart by content."""

import os
import re
from pathlib import Path

from ..errors import Error
from ..progress import Progress, no_progress
from . import bin, llama2c
from .checkpoint import Checkpoint
from .diagnose import about, read_head

PathLike = str | os.PathLike[str]
_MODEL_FILE_ENDINGS = ".bin", ".gguf", ".safetensors", ".pt", ".pth", ".model", ".json"


def open_checkpoint(
    source: PathLike, tokenizer: PathLike | None = None, progress: Progress = no_progress
) -> Checkpoint:
    path, tokenizer_path = Path(source).expanduser(), Path(tokenizer).expanduser() if tokenizer else None
    if isinstance(source, str) and is_hub_id(source):
        from .hub import download

        if source.count("/") > 1:
            raise Error(
                f"{source} is no path here, and single files from the hub are not supported; give owner/name"
            )
        path = download(source, progress)

    with about(path):
        if path.is_dir():
            from . import hf

            return hf.read(path, tokenizer_path)
        head = read_head(path)
        if head.startswith(bin.MAGIC):
            return bin.read(path, head, tokenizer_path)
        if llama2c.recognises(head):
            return llama2c.read(path, head, tokenizer_path)
        if head[8:10] == b'{"' or path.name == "config.json":
            raise Error("this is one file of a Hugging Face model; give its folder")
        if b"<unk>" in head or b'"added_tokens"' in head:
            raise Error("this is a tokenizer, not a model; the model comes first, and the tokenizer after -z")
        raise Error(f"this is not a model, or is truncated: it starts with {head[:40]!r}")


def is_hub_id(name: str) -> bool:
    parts = name.split("/")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)+", name) or os.path.lexists(parts[0]):
        return False
    return len(parts) > 2 or not name.endswith(_MODEL_FILE_ENDINGS)
