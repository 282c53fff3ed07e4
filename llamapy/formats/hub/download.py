"""Fetching a model from the Hugging Face hub, into the hub's usual cache."""

import io
from collections.abc import Generator
from contextlib import closing
from glob import escape
from pathlib import Path
from posixpath import dirname
from typing import Any

from huggingface_hub import constants, errors, get_session, hf_hub_url, model_info, snapshot_download
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, tqdm

from ...errors import Error
from ...progress import Progress, notice
from ..gguf import header
from ..lora.settings import read_settings
from . import cache
from .checks import check_folder, check_gguf, check_size
from .ids import HubId
from .needs import Needs

# Some machines set a timeout of years to mean none, and httpcore2 2.19 overflows on that.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)

PATIENCE = 5  # seconds to wait for the hub, if the cache may do instead


def download(hub_id: HubId, progress: Progress, needs: Needs) -> Path:
    """The model's folder or file. If the hub cannot be asked, the cache has to do."""
    try:
        is_known = cache.repository_folder(hub_id.repository).exists()
        try:
            timeout = PATIENCE if is_known else constants.HF_HUB_DOWNLOAD_TIMEOUT
            info = model_info(
                hub_id.repository, revision=hub_id.revision, files_metadata=True, timeout=timeout
            )
        except errors.RevisionNotFoundError:
            raise Error("the repository has no such revision") from None
        except Exception as error:
            return _from_cache(hub_id, needs, error)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        return _fetch(hub_id, str(info.sha), sizes, progress, needs)
    except Error as error:
        raise Error(f"{hub_id}: {error}") from None
    except errors.GatedRepoError:
        remedy = "accept its terms on huggingface.co, then run `hf auth login`"
        raise Error(f"{hub_id.repository} is gated: {remedy}") from None
    except errors.RepositoryNotFoundError, errors.HFValidationError:
        raise Error(f"{hub_id} is neither a path here nor a model that you can see on the hub") from None
    except Exception as error:  # the network can fail in as many ways as its libraries have exceptions
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Error(f"{hub_id} is no path here, and downloading it failed: {cause}") from error


def _from_cache(hub_id: HubId, needs: Needs, failure: Exception) -> Path:
    try:
        path = cache.find(hub_id, needs)
    except Error as error:
        raise Error(f"the hub does not answer, and in the cache, {error}") from None
    if not path:
        raise failure
    if not isinstance(failure, errors.OfflineModeIsEnabled):
        notice(f"the hub does not answer for {hub_id.repository}, so this is the cached copy")
    return path


def _fetch(hub_id: HubId, commit: str, sizes: dict[str, int], progress: Progress, needs: Needs) -> Path:
    files, bar = hub_id.choose(sizes, needs.weights, needs.adapter), _progress_bar(progress)
    folder = cache.repository_folder(hub_id.repository) / "snapshots" / commit

    def fetch(names: list[str]) -> Path:
        if all((folder / name).exists() for name in names):
            return folder
        options: Any = {"revision": hub_id.revision, "allow_patterns": list(map(escape, names))}
        return Path(snapshot_download(hub_id.repository, tqdm_class=bar, **options))

    if not (files.weights or files.others):
        raise Error("this repository has no model in a format that is known here")
    if needs.weights and not all(
        (folder / name).exists() for name in files.weights
    ):  # before gigabytes of them
        size = sum(sizes[name] for name in files.weights)
        if files.is_adapter:
            read_settings(fetch(files.others) / dirname(files.weights[0]))
        elif not files.model:
            check_folder(fetch(files.others), size, needs)
        elif files.model.endswith(".gguf"):
            with closing(_chunks(hf_hub_url(hub_id.repository, files.model, revision=commit))) as chunks:
                check_gguf(header.read_start(chunks), size, needs)
        else:
            check_size(size, 0, needs)
    return fetch(files.others + files.weights) / files.model


def _chunks(url: str) -> Generator[bytes]:
    options: Any = {"follow_redirects": True, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    with get_session().stream("GET", url, headers=build_hf_headers(), **options) as response:
        hf_raise_for_status(response)
        yield from response.iter_bytes(1 << 20)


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
