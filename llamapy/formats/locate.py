"""From what a user typed to the reader for it. Files are told apart by content."""

import os
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import Error
from ..progress import Progress, no_progress, notice
from ..tokenizer import Tokenizer
from . import bin, llama2c, pytorch
from .checkpoint import Checkpoint
from .diagnose import about, is_pickle, read_head
from .gguf import header as gguf_header
from .gguf import reader as gguf
from .gguf import vocabulary as gguf_vocabulary
from .hub.needs import Needs
from .tokenizer_files import NO_TOKENIZER, fitting_tokenizer, is_tokenizer, read_tokenizer, tokenizer_in

if TYPE_CHECKING:  # most starts have no adapter, and do not import this
    from .lora.merging import Adapter

type PathLike = str | os.PathLike[str]
_NO_LIMIT = Needs()


def open_checkpoint(
    source: PathLike,
    tokenizer: PathLike | None = None,
    progress: Progress = no_progress,
    needs: Needs = _NO_LIMIT,
    lora: PathLike | None = None,
) -> Checkpoint:
    """An adapter as the source is merged into the model that it names, and `lora` is merged after that."""
    given = _given_tokenizer(tokenizer, progress)
    adapters = [] if lora is None else [_adapter(local_path(lora, progress, Needs(adapter=True)))]
    path = local_path(source, progress, needs._replace(tokenizer=not (given or adapters)))
    if _is_adapter(path):
        adapters.insert(0, adapter := _adapter(path))
        with adapter.about_base():
            path = local_path(adapter.base(), progress, needs._replace(tokenizer=False))
            if _is_adapter(path):
                raise Error(f"{path} is an adapter too")
            base = _read_base(path, given, adapters)
    else:
        base = _read_base(path, given, adapters)
    if not (adapters or (given and given.is_dir())):
        return base
    from .fine_tunes import fine_tuned

    return fine_tuned(base, adapters, given)


def _given_tokenizer(tokenizer: PathLike | None, progress: Progress) -> Path | None:
    """A file, or a folder that has one."""
    if not tokenizer:
        return None
    path = local_path(tokenizer, progress, Needs(weights=False))
    if path.is_dir() and not tokenizer_in(path):
        raise Error(f"{tokenizer}: {NO_TOKENIZER}; give -z a folder that has one, or a tokenizer's file")
    return path.parent if path.name == "vocab.json" and path.exists() else path  # it is only a part of one


def _adapter(path: Path) -> Adapter:
    from .lora.merging import Adapter

    return Adapter(path)


def _is_adapter(path: Path) -> bool:
    """A folder that also has a whole model is that model."""
    if not path.is_dir():
        return path.name.startswith(("adapter_model.", "adapter_config."))
    with about(path):
        names = os.listdir(path)
    if "adapter_config.json" not in names or _has_hf_model(names):
        return False
    return any(name.startswith("adapter_model.") for name in names) or not gguf.first_shards(names)


def _read_base(path: Path, given: Path | None, adapters: list[Adapter]) -> Checkpoint:
    """An adapter's tokenizer may have outgrown the base model, so it only stands in for a missing one."""
    with about(path):
        path = _model_in(path) if path.is_dir() else path
    if adapters and path.is_dir():
        spare = [given, *(tokenizer_in(adapter.folder) for adapter in adapters)]
        given = None if tokenizer_in(path) else next(filter(None, spare), None)
    return _read(path, tokenizer_in(given) if given and given.is_dir() else given)


def _read(path: Path, tokenizer_path: Path | None) -> Checkpoint:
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
    given = _given_tokenizer(tokenizer, progress)
    if given and given.is_dir():
        return open_tokenizer(given)
    path = local_path(source, progress, Needs(weights=bool(tokenizer), tokenizer=False))
    with about(path):
        names = set(os.listdir(path)) if path.is_dir() and not given else set()
        is_meta = "params.json" in names and "config.json" not in names
        if names and tokenizer_in(path) and not is_meta:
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
    return open_checkpoint(path, given, progress).tokenizer


def local_path(source: PathLike, progress: Progress = no_progress, needs: Needs = _NO_LIMIT) -> Path:
    if isinstance(source, str) and not os.path.exists(source):
        from .hub.ids import HubId  # both are slow to import

        if hub_id := HubId.of(source):
            from .hub.download import download

            return download(hub_id, progress, needs)
    return Path(source).expanduser()


def _has_hf_model(names: list[str]) -> bool:
    return "config.json" in names and any(re.match(r"model.*\.safetensors|pytorch_model", x) for x in names)


def _model_in(folder: Path) -> Path:
    """The model file in a folder, or the folder itself if it has a Hugging Face model, which we prefer."""
    names = sorted(file.name for file in folder.iterdir())
    if _has_hf_model(names):
        if "adapter_config.json" in names:
            notice(f"the adapter beside this model is left out; to merge it, give --lora {folder}")
        return folder
    if "params.json" in names and "config.json" not in names:
        return folder / "params.json"
    if shards := list(filter(pytorch.SHARD.fullmatch, names)):
        return folder / shards[0]
    if len(models := gguf.first_shards(names)) > 1:
        raise Error(f"there are several GGUF files here; add the name of one: {', '.join(models)}")
    return folder.joinpath(*models)
