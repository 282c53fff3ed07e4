"""Fetching a model from the Hugging Face hub, into the hub's usual cache."""

import io
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from glob import escape
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import (
    HfFileSystem,
    constants,
    errors,
    list_repo_files,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import tqdm

from ..errors import Error
from ..progress import Progress
from .diagnose import read_json
from .gguf.reader import SHARD, only_model, supported_family
from .hf.settings import read_config

# Some machines set a timeout of years to mean none, and httpcore2 2.19 overflows on that.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)

_SMALL_FILES = ["config.json", "generation_config.json", "params.json", "adapter_config.json"]
_SMALL_FILES += ["tokenizer.json", "tokenizer.model", "tokenizer_config.json", "added_tokens.json"]
_SMALL_FILES += ["special_tokens_map.json", "chat_template.jinja", "additional_chat_templates/*.jinja"]
_SMALL_FILES += ["chat_template.json"]
# A repository often has the same weights in several forms. The first that it has is enough.
_WEIGHTS = [
    ["model*.safetensors", "model.safetensors.index.json"],
    ["pytorch_model*.bin", "pytorch_model.bin.index.json"],
    ["consolidated.??.pth"],
]


def download(hub_id: str, progress: Progress, weights: bool) -> Path:
    """`owner/name` gives a folder, and `owner/name/file` that file."""
    owner, name, *inside = hub_id.split("/")
    repository, file, bar = f"{owner}/{name}", "/".join(inside), _progress_bar(progress)

    def fetch(patterns: list[str]) -> Path:
        return Path(snapshot_download(repository, allow_patterns=patterns, tqdm_class=bar))

    def is_news(record: logging.LogRecord) -> bool:
        """We try several patterns, and report the outcome ourselves."""
        return not record.getMessage().startswith("No files matched")

    log = logging.getLogger(snapshot_download.__module__)
    log.addFilter(is_news)
    try:
        return _fetch_model(repository, file, weights, fetch)
    except Error as error:
        raise Error(f"{hub_id}: {error}") from None
    except errors.GatedRepoError:
        remedy = "accept its terms on huggingface.co, then run `hf auth login`"
        raise Error(f"{repository} is gated: {remedy}") from None
    except errors.RepositoryNotFoundError, errors.HFValidationError:
        raise Error(f"{hub_id} is neither a path here nor a model that you can see on the hub") from None
    except Exception as error:  # the network can fail in as many ways as its libraries have exceptions
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Error(f"{hub_id} is no path here, and downloading it failed: {cause}") from error
    finally:
        log.removeFilter(is_news)


def _fetch_model(repository: str, file: str, weights: bool, fetch: Callable[[list[str]], Path]) -> Path:
    if not file:
        if weights:  # before gigabytes of them
            cached = try_to_load_from_cache(repository, "config.json")
            settings = Path(cached) if isinstance(cached, str) else fetch(["config.json"]) / "config.json"
            if given := read_json(settings):
                read_config(given)
        for patterns in _WEIGHTS if weights else [["tokenizer.*"]]:
            folder = fetch(_SMALL_FILES + patterns * weights)
            if any(folder.glob(patterns[0])):
                return folder
        file = only_model(list_repo_files(repository)) or ""
        if not file:
            return folder  # whose reader names what is missing
    if weights and file.endswith(".gguf"):
        _check_architecture(repository, SHARD.sub(r"-00001-of-\2.gguf", file))
    patterns = [SHARD.sub(r"-?????-of-\2.gguf", escape(file))]
    if file.endswith((".bin", ".pt")):  # llama2.c's, whose tokenizer lies beside it
        patterns += [(PurePosixPath(file).parent / x).as_posix() for x in ("tok*.bin", "tokenizer.model")]
    path = fetch(patterns) / file
    if not path.exists():
        raise Error(f"this is no path here, and {repository} has no such file")
    return path


def _check_architecture(repository: str, file: str) -> None:
    """Before the download. It is a GGUF file's first key."""
    if not isinstance(try_to_load_from_cache(repository, file), str):
        with suppress(FileNotFoundError):  # which the download reports
            head = HfFileSystem().read_bytes(f"{repository}/{file}", start=0, end=256)
            if found := re.search(rb"general\.architecture\x08\0{3}(.)\0{7}", head, re.DOTALL):
                supported_family(head[found.end() :][: ord(found[1])].decode(errors="replace"), {})


def _progress_bar(progress: Progress) -> type[tqdm]:
    received = 0

    class Bar(tqdm):
        """Passes on the count of bytes, and prints nothing."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            nonlocal received
            if self.unit == "B" and self.total:
                received = max(received, self.n)  # the hub counts twice: bytes transferred, and written
                progress("downloading", min(received, self.total), self.total)

    return Bar
