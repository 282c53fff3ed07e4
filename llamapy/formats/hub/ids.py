"""What a hub id means: a repository, a revision, and which of its files make the model."""

import os
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from posixpath import basename, dirname, join
from typing import NamedTuple

from ...errors import Error
from ..gguf.reader import SHARD, first_shards

DEFAULT_TYPE = "Q4_K_M"

_PART = r"(?!\.\.?(?![\w.-]))[\w.-]+"  # of a path, but not `.` or `..`
_ID = re.compile(
    rf"(?:hf\.co/)?(?P<repository>\w[\w.-]*/{_PART})(?:/(?P<file>{_PART}(?:/{_PART})*))?"
    rf"(?::(?P<type>[\w-]+))?(?:@(?P<revision>{_PART}(?:/{_PART})*)(?::(?P<later_type>[\w-]+))?)?"
)
_TYPE = re.compile(r"(?<![a-z0-9])(?:ud-)?(?:[it]?q\d\w*|b?fp?(?:16|32)|mxfp4\w*)(?=[-./])", re.IGNORECASE)
_FILE_ENDINGS = ".bin", ".gguf", ".safetensors", ".pt", ".pth", ".model", ".json"

_SMALL_FILES = ["config.json", "generation_config.json", "params.json", "adapter_config.json"]
_SMALL_FILES += ["tokenizer.json", "tokenizer.model", "tokenizer_config.json", "added_tokens.json"]
_SMALL_FILES += ["special_tokens_map.json", "chat_template.jinja", "additional_chat_templates/*.jinja"]
_SMALL_FILES += ["chat_template.json"]
_OTHER_TOKENIZERS = ["vocab.json", "merges.txt", "tekken.json"]  # which are read if there is no tokenizer.*
_ADAPTERS = ["adapter_model.safetensors", "adapter_model.bin"]
# A repository often has the same weights in several forms. The first that it has is enough.
_WEIGHTS = [
    ["model*.safetensors", "model.safetensors.index.json"],
    ["pytorch_model*.bin", "pytorch_model.bin.index.json"],
    ["consolidated.??.pth"],
]


class Files(NamedTuple):
    model: str  # the file to open, or "" for the folder
    weights: list[str]
    others: list[str]  # small ones: the settings and the tokenizer

    @property
    def is_adapter(self) -> bool:
        return any(basename(name) in _ADAPTERS for name in self.weights)


class HubId(NamedTuple):
    """owner/name[/file][:type][@revision]"""

    repository: str
    file: str | None = None
    type: str | None = None  # of a GGUF file
    revision: str | None = None

    @classmethod
    def of(cls, name: str) -> HubId | None:
        """None if it is rather a path."""
        found = _ID.fullmatch(name)
        if not found or os.path.lexists(name.partition("/")[0]):
            return None
        if not found["file"] and name.endswith(_FILE_ENDINGS):
            return None
        return cls(
            found["repository"], found["file"], found["type"] or found["later_type"], found["revision"]
        )

    def __str__(self) -> str:
        return "".join(mark + part for mark, part in zip(("", "/", ":", "@"), self, strict=True) if part)

    def choose(self, names: Collection[str], with_weights: bool = True, adapter: bool = False) -> Files:
        """Among the names of the repository's files."""
        if self.file and self.type:
            raise Error("give either a file or a type")
        if not (self.file or self.type):
            small, adapters = _small_files(names, ""), [name for name in _ADAPTERS if name in names]
            if not with_weights and _matching(small, ["tokenizer.*", *_OTHER_TOKENIZERS]):
                return Files("", [], small)
            if adapter:
                return Files("".join(adapters[:1]), adapters[:1], small)
            for patterns in _WEIGHTS:
                if _matching(names, patterns[:1]):
                    return Files("", _matching(names, patterns), small)
            if not first_shards(names):
                return Files("", adapters[:1], small)  # or else the folder's reader names what is missing
        file = self.file or self._gguf(first_shards(names))
        if file not in names:
            raise Error(f"this is no path here, and {self.repository} has no such file")
        shards = [name for name in names if SHARD.sub(".gguf", name) == SHARD.sub(".gguf", file)]
        beside = []
        if basename(file) in _ADAPTERS:
            beside = _small_files(names, dirname(file))
        elif file.endswith((".bin", ".pt")):  # llama2.c's, whose tokenizer lies beside it
            beside = _matching(names, [join(dirname(file), x) for x in ("tok*.bin", "tokenizer.model")])
        weights = sorted(filter(SHARD.search, shards)) if SHARD.search(file) else [file]
        return Files(weights[0], weights, beside)

    def _gguf(self, models: list[str]) -> str:
        if not models:
            raise Error("this repository has no GGUF file; leave out the type, and --quantize it if you like")
        if len(models) == 1 and not self.type:
            return models[0]
        wanted = (self.type or DEFAULT_TYPE).upper()
        for spelling in wanted, f"UD-{wanted}":
            if len(matching := [name for name in models if type_of(name) == spelling]) == 1:
                return matching[0]
        choices = ", ".join(str(one).removeprefix(self.repository) for one in ids_of(self.repository, models))
        raise Error(f"there is no single {wanted} file; after {self.repository}, write one of {choices}")


def type_of(file: str) -> str:
    """As a GGUF file's name gives it, or nothing."""
    return "".join(_TYPE.findall(file)[-1:]).upper()


def ids_of(repository: str, models: list[str]) -> list[HubId]:
    """For each GGUF file, by its type if that is enough to tell."""
    types = list(map(type_of, models))
    return [
        HubId(repository, type=kind) if kind and types.count(kind) == 1 else HubId(repository, file)
        for file, kind in zip(models, types, strict=True)
    ]


def _small_files(names: Collection[str], folder: str) -> list[str]:
    has_tokenizer = any(join(folder, name) in names for name in ("tokenizer.json", "tokenizer.model"))
    patterns = _SMALL_FILES + ([] if has_tokenizer else _OTHER_TOKENIZERS)
    return _matching(names, [join(folder, pattern) for pattern in patterns])


def _matching(names: Collection[str], patterns: list[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
