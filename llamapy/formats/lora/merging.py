"""Merging an adapter into its base model."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...errors import Error
from ...families import FAMILIES
from ...families.llama import without
from ...model import Config
from ...progress import notice
from ...quant.formats import F16, F32, Q8_0, Format
from ...system.inputs import note_input
from .. import views
from ..checkpoint import StoredTensor, Tensors, tied_if_equal
from ..diagnose import FileError, about
from ..hf.weights import ADAPTER_FILES
from ..naming import HUGGING_FACE
from ..tokenizer_files import FOLDER_FILES
from .settings import CONFIG, read_settings
from .weights import Changes, read_changes

_TABLES = _EMBEDDING, _CLASSIFIER = HUGGING_FACE.key("token_embedding"), HUGGING_FACE.key("classifier")


class Adapter:
    def __init__(self, path: Path) -> None:
        """`path` is its folder, or one of its files."""
        self.folder = path if path.is_dir() else path.parent
        with about(path):
            path.stat()
            if path.suffix == ".gguf":
                raise Error("an adapter in GGUF is not supported; name the folder that peft has saved")
            if not (path.is_dir() or path.name in (CONFIG, *ADAPTER_FILES)):
                raise Error(f"this is no adapter; name the folder that has {CONFIG}")
            if not os.path.lexists(self.folder / CONFIG):
                raise Error(f"this is no adapter, as there is no {CONFIG} here")
            self.settings = read_settings(self.folder)
            files = [path] if path.name in ADAPTER_FILES else [self.folder / x for x in ADAPTER_FILES]
            if not (files := list(filter(os.path.lexists, files))):
                raise Error(f"no {' or '.join(ADAPTER_FILES)} here")
        self.file = files[0]
        for name in *ADAPTER_FILES, *FOLDER_FILES:  # no output may replace them, even if they are not read
            note_input(self.folder / name)

    def base(self) -> str:
        """The path or hub id of the model that it names."""
        name, revision = self.settings.base, self.settings.revision
        if not name:
            raise Error("none is named")
        if not name.isprintable():
            raise Error(f"{name!r:.80} is no name of one")
        if os.path.exists(name):
            return name
        if found := re.search(r"(-unsloth)?-bnb-[48]bit", name, re.IGNORECASE):
            original = name.replace(found[0], "")
            raise Error(f"{name} is quantised by bitsandbytes, and its original is likely {original}")
        return f"{name}@{revision}" if revision else name

    @contextmanager
    def about_base(self) -> Iterator[None]:
        """Add the remedy to any error in opening the model that it names."""
        try:
            yield
        except Error as error:
            remedy = f"to merge it into a model of your choice, name that, and add --lora {self.folder}"
            raise FileError(f"{self.folder}: this adapter's base model: {error}; {remedy}") from None

    def merged(self, config: Config, base: Tensors) -> tuple[Config, Tensors]:
        """No weight is computed until it is read."""
        with about(self.file):
            changes = read_changes(self.file, self.settings, FAMILIES[config.family].hf_interleaves_experts)
            was_tied, config = config.tied_classifier, replace(config, tied_classifier=False)
            if was_tied:  # an adapter can change one of the two and not the other
                base = base | {"classifier": base["token_embedding"]}
                _share_tied(changes)
            keys = [*changes.frozen, *changes.saved, *changes.rows, *changes.loras]
            changed = HUGGING_FACE.edited(
                config, base, {key: partial(_changed, changes, key) for key in keys}
            )

            tensors = base | changed
            embedding, classifier = tensors["token_embedding"], tensors["classifier"]
            if embedding.rows != classifier.rows:
                sizes = f"the embedding has {embedding.rows} tokens and the classifier {classifier.rows}"
                raise Error(f"{sizes}; save the adapter with both in modules_to_save")
            config = replace(config, vocab_size=embedding.rows)
            if was_tied and not {"token_embedding", "classifier"} & changed.keys():
                config, tensors = replace(config, tied_classifier=True), without(tensors, "classifier")
            elif was_tied:
                config = tied_if_equal(config, tensors)
        for name in changed.keys() & tensors.keys():
            tensors[name] = views.rounded(changed[name], _merged_format(base[name]))
        if any(base[name].format.quantized for name in changed):
            notice(
                "the base model is quantised, and rounding the merged weights to its type again can undo the"
                " adapter; for a small file, merge it into the unquantised model"
            )
        return config, tensors


def _share_tied(changes: Changes) -> None:
    """peft keeps the frozen weights tied, and the rows that it trains. A LoRA or a copy is one module's."""
    for key, other in _TABLES, _TABLES[::-1]:
        if other in changes.frozen:
            changes.frozen.setdefault(key, changes.frozen[other])
    if _EMBEDDING in changes.rows and _CLASSIFIER not in changes.saved:
        changes.rows.setdefault(_CLASSIFIER, changes.rows[_EMBEDDING])


def _changed(changes: Changes, key: str, tensor: StoredTensor) -> StoredTensor:
    if saved := changes.saved.get(key) or changes.frozen.get(key):
        if saved.shape != ((saved.rows, tensor.columns) if key in _TABLES else tensor.shape):
            found = f"the tensor {key} is {saved.shape}, but {tensor.shape} in this model"
            raise Error(f"{found}; give the model that the adapter was trained on")
        tensor = views.widened(saved)
    for change in filter(None, [changes.rows.get(key), changes.loras.get(key)]):
        tensor = change.merged(tensor)
    return tensor


def _merged_format(base: StoredTensor) -> Format:
    """An update is often smaller than a step of the base's format, and rounding to that would undo it."""
    if len(base.shape) == 1:
        return F32
    if not base.format.quantized:
        return base.format
    return F16 if base.format is Q8_0 else Q8_0
