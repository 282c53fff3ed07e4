"""The models in the hub's cache on this machine. This needs no network."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from ...errors import Error
from .. import llama2c
from ..diagnose import read_head, read_json
from ..gguf import reader as gguf
from ..hf.weights import weight_files
from .checks import check_folder, check_gguf
from .ids import Files, HubId, ids_of, type_of
from .needs import Needs


class CachedModel(NamedTuple):
    name: str  # an id that opens it
    bytes: int
    format: str
    path: Path


def repository_folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))


def find(hub_id: HubId, needs: Needs) -> Path | None:
    """Raises `Error` if the cache has some of the repository, but not what the id asks for."""
    errors = []
    for snapshot in _snapshots(hub_id):
        try:
            files = hub_id.choose(_names(snapshot), needs.weights, needs.adapter)
            if files.weights:
                _describe(snapshot, files)
            if files.weights or (files.others and not needs.weights):
                return snapshot / files.model
        except Error as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return None


def runnable_models() -> Iterator[CachedModel]:
    """Each once, under the shortest id that leads to it."""
    for folder in sorted(Path(constants.HF_HUB_CACHE).glob("models--*--*"), key=lambda x: x.name.lower()):
        repository, listed = folder.name.removeprefix("models--").replace("--", "/"), dict[Path, HubId]()
        branches = {commit: name for name, commit in _refs(folder).items()}
        snapshots = _snapshots(HubId(repository))
        for snapshot in snapshots + sorted(set(folder.glob("snapshots/*")) - set(snapshots)):
            names = _names(snapshot)
            singles = [HubId(repository, name) for name in names if _is_llama2c(snapshot / name)]
            ids = ids_of(repository, gguf.first_shards(names)) + singles
            for hub_id in [HubId(repository)] * ("config.json" in names) + ids:
                with suppress(Error, OSError):
                    files = hub_id.choose(names)
                    format, blob = _describe(snapshot, files), (snapshot / max(files.weights)).resolve()
                    if snapshot not in snapshots or hub_id in listed.values():
                        hub_id = hub_id._replace(revision=branches.get(snapshot.name, snapshot.name))
                    if listed.setdefault(blob, hub_id) is hub_id:
                        size = sum((snapshot / name).stat().st_size for name in files.weights)
                        yield CachedModel(str(hub_id), size, format, snapshot / files.model)


def _describe(snapshot: Path, files: Files) -> str:
    """The format's name. Raises `Error` if a file is missing, or the model cannot run."""
    path, needs = snapshot / files.model, Needs(tokenizer=False)
    if path.suffix == ".gguf":
        check_gguf(next(iter(gguf.read_shards(path).values())), 0, needs)
        return f"GGUF {type_of(files.model)}".strip()
    if not files.weights:
        raise Error("it has no weights")
    if files.is_adapter:
        return "LoRA adapter"
    if files.model or files.weights[0].endswith(".pth"):
        return "llama2.c" if files.model else "Meta"
    check_folder(snapshot, 0, needs)
    kind = "safetensors" if weight_files(snapshot, None)[0].suffix == ".safetensors" else "PyTorch"
    settings = read_json(snapshot / "config.json")
    return f"{kind} {settings.get('dtype') or settings.get('torch_dtype') or ''}".strip()


def _snapshots(hub_id: HubId) -> list[Path]:
    """The revision's own. For the main branch, earlier ones follow: each has only what was fetched then."""
    folder, revision = repository_folder(hub_id.repository), hub_id.revision or "main"
    refs, found = _refs(folder), sorted(folder.glob("snapshots/*"), key=lambda x: -x.stat().st_mtime)
    commit = refs.get(revision, revision)  # of which seven digits are enough
    own = [snapshot for snapshot in found if len(commit) >= 7 and snapshot.name.startswith(commit)]
    return own + [snapshot for snapshot in found if revision == "main" and snapshot.name not in refs.values()]


def _refs(folder: Path) -> dict[str, str]:
    """Commits, by the names of branches and tags."""
    return {
        name: (folder / "refs" / name).read_text("ascii", "replace").strip()
        for name in _names(folder / "refs")
    }


def _names(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _is_llama2c(path: Path) -> bool:
    with suppress(Error, OSError):
        return (
            path.suffix == ".bin" and not path.name.startswith("tok") and llama2c.recognises(read_head(path))
        )
    return False
