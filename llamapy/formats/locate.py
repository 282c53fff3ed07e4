"""From what a user typed to the reader for it. Files are told apart by content."""

import os
import re
from functools import partial
from pathlib import Path

from ..errors import Error
from ..progress import Progress, no_progress
from ..tokenizer import Tokenizer
from . import bin, llama2c, pytorch
from .checkpoint import Checkpoint
from .diagnose import about, is_pickle, read_head
from .gguf import header as gguf_header
from .gguf import reader as gguf
from .gguf import vocabulary as gguf_vocabulary
from .hub.needs import Needs
from .tokenizer_files import fitting_tokenizer, is_tokenizer, read_tokenizer

type PathLike = str | os.PathLike[str]
_NO_LIMIT = Needs()


def open_checkpoint(
    source: PathLike,
    tokenizer: PathLike | None = None,
    progress: Progress = no_progress,
    needs: Needs = _NO_LIMIT,
) -> Checkpoint:
    path = local_path(source, progress, needs._replace(tokenizer=not tokenizer))
    tokenizer_path = Path(tokenizer).expanduser() if tokenizer else None
    with about(path):
        path = _model_in(path) if path.is_dir() else path
    with about(path):
        if path.is_dir() or path.name == "config.json":
            from .hf import reader as hf

            return hf.read(path if path.is_dir() else path.parent, tokenizer_path)
        head = read_head(path)
        if head.startswith(bin.MAGIC):
            return bin.read(path, head, tokenizer_path)
        if head.startswith(gguf_header.MAGIC):
            return gguf.read(path, partial(fitting_tokenizer, [tokenizer_path]) if tokenizer_path else None)
        if llama2c.recognises(head):
            return llama2c.read(path, head, tokenizer_path)
        if path.name == "params.json" or (is_pickle(head) and pytorch.SHARD.fullmatch(path.name)):
            with about(path.parent):
                return pytorch.read_meta(path.parent, tokenizer_path)
        if head[8:10] == b'{"' or (is_pickle(head) and path.name.startswith("pytorch_model")):
            from .hf import reader as hf

            return hf.read(path.parent, tokenizer_path, path)
        if is_pickle(head):
            return pytorch.read_training_checkpoint(path, tokenizer_path)
        if is_tokenizer(head):
            raise Error("this is a tokenizer, not a model; the model comes first, and the tokenizer after -z")
        if len(head) == 512 and head[:2] == b"\1\0" and head[2:4] != b"\0\0":  # BOS, as 16 bits
            raise Error("this looks like the token ids that llama2.c trains on, and is no model")
        raise Error(f"this is not a model, or is truncated: it starts with {head[:40]!r}")


def open_draft(
    draft: PathLike, tokenizer: PathLike | None, model: Checkpoint, progress: Progress
) -> Checkpoint:
    """A draft model needs the same tokenizer. Comparing a sample of the tokens is enough to check that,
    because a draft token that means something else is only rejected."""
    source = open_checkpoint(draft, tokenizer, progress)
    for token in range(0, min(source.tokenizer.vocab_size, model.tokenizer.vocab_size), 37):
        ours, theirs = model.tokenizer.piece(token), source.tokenizer.piece(token)
        if ours and theirs and ours != theirs:
            raise Error(f"{draft}: a draft model needs the model's tokenizer, but token {token} differs")
    return source


def open_tokenizer(
    source: PathLike, tokenizer: PathLike | None = None, progress: Progress = no_progress
) -> Tokenizer:
    """A model's tokenizer, if possible without its weights, or a tokenizer file."""
    path = local_path(source, progress, Needs(weights=bool(tokenizer), tokenizer=False))
    given = Path(tokenizer).expanduser() if tokenizer else None
    with about(path):
        names = set(os.listdir(path)) if path.is_dir() and not given else set()
        is_meta = "params.json" in names and "config.json" not in names
        if names & {"tokenizer.json", "tokenizer.model"} and not is_meta:
            from .hf import tokenizer as hf

            return hf.read_tokenizer(path)
        head = b"" if path.is_dir() else read_head(path)
        if head.startswith(gguf_header.MAGIC):
            keys = next(iter(gguf.read_shards(path).values())).keys
            if not given:
                return gguf_vocabulary.read_tokenizer(keys)
            return gguf_vocabulary.with_special_tokens(read_tokenizer(given), keys)
        if is_tokenizer(head):
            return read_tokenizer(given or path)
    return open_checkpoint(path, given).tokenizer


def local_path(source: PathLike, progress: Progress = no_progress, needs: Needs = _NO_LIMIT) -> Path:
    if isinstance(source, str) and not os.path.exists(source):
        from .hub.ids import HubId  # both are slow to import

        if hub_id := HubId.of(source):
            from .hub.download import download

            return download(hub_id, progress, needs)
    return Path(source).expanduser()


def _model_in(folder: Path) -> Path:
    """The model file in a folder, or the folder itself if it has a Hugging Face model, which we prefer."""
    names = sorted(file.name for file in folder.iterdir())
    if "config.json" in names and any(re.match(r"model.*\.safetensors|pytorch_model", x) for x in names):
        return folder
    if "params.json" in names and "config.json" not in names:
        return folder / "params.json"
    if shards := list(filter(pytorch.SHARD.fullmatch, names)):
        return folder / shards[0]
    if len(models := gguf.first_shards(names)) > 1:
        raise Error(f"there are several GGUF files here; add the name of one: {', '.join(models)}")
    return folder.joinpath(*models)
