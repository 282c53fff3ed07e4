"""The tensors of a Hugging Face folder, under the names that a model of text alone has."""

import math
import os
import re
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from ...errors import Error
from ...quant.formats import BF16, BLOCK, F16, F32, MXFP4, Format
from .. import pickles
from ..checkpoint import StoredTensor, Tensors
from ..diagnose import about, check_present, read_head, read_json
from .quantization import FP8_FORMATS, REMEDY

# In order of preference; each is whole, or in shards with an index.
WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"
ADAPTER_FILES = "adapter_model.safetensors", "adapter_model.bin"
_BYTES = Format("u8", 24, (("values", np.uint8, BLOCK),))
_FORMATS = {"F32": F32, "F16": F16, "BF16": BF16} | FP8_FORMATS
# The ends of the keys that may hold plain bytes: the two tensors of an MXFP4 matrix, and FP8's exponents.
_PACKED = "_blocks", "_scales", "_scale", "_scale_inv"
_TEXT_MODEL = re.compile(
    r"(?:language_model\.model|model\.language_model)\.(.*)|(?:language_model\.)?(lm_head.*)"
)


def read_tensors(files: list[Path], multimodal: bool = False) -> Tensors:
    stored: Tensors = {}
    for file in files:
        with about(file):
            pickled = file.suffix != ".safetensors"
            found = pickles.stored_tensors(pickles.load(file)) if pickled else _read_safetensors(file)
            if twice := found.keys() & stored.keys():
                raise Error(f"the tensor {min(twice)!r} is in another shard too")
            stored |= found
    stored = text_model(stored) if multimodal else stored
    for key in [key.removesuffix("_blocks") for key in stored if key.endswith("_blocks")]:
        stored[key] = _mxfp4(key, stored.pop(f"{key}_blocks"), stored.pop(f"{key}_scales", None))
    return stored


def text_model(stored: Tensors) -> Tensors:
    """Of a model that also takes images or sound."""
    matches = filter(None, map(_TEXT_MODEL.fullmatch, stored))
    return {x[2] or f"model.{x[1]}": stored[x[0]] for x in matches}


def weight_files(folder: Path, member: Path | None) -> list[Path]:
    for name in WEIGHT_FILES:
        files = [folder / name]
        if not os.path.lexists(files[0]):
            shards = read_json(folder / f"{name}.index.json").get("weight_map")
            names = {Path(str(x)).name for x in shards.values()} if isinstance(shards, dict) else set()
            files = [folder / shard for shard in sorted(names)]
        if files and member in (None, *files):
            check_present(files)
            return files
    if member:
        raise Error(f"these weights are neither {' nor '.join(WEIGHT_FILES)}, nor shards in the index of one")
    raise Error(f"no {' or '.join(WEIGHT_FILES)} here, whole or in shards with an .index.json")


def _read_safetensors(file: Path) -> Tensors:
    """The library checks that the tensors follow each other without gaps, which gives their offsets. Reading
    through it would hold up other threads, and keep the file's pages in our memory."""
    offset = 8 + int.from_bytes(read_head(file)[:8], "little")
    try:
        opened = safe_open(file, "numpy")
    except SafetensorError as error:
        raise Error(f"the file is truncated or damaged ({error}); download it again") from None
    tensors = {}
    for key in opened.offset_keys():
        stored = opened.get_slice(key)
        shape, dtype = tuple(stored.get_shape()), stored.get_dtype()
        if key.endswith(".qweight"):  # early ones do not say so in config.json
            raise Error(f"these weights are quantised by GPTQ or AWQ, which is not supported; {REMEDY}")
        if not (format := _BYTES if dtype == "U8" and key.endswith(_PACKED) else _FORMATS.get(dtype)):
            raise Error(f"the tensor {key!r} is {dtype}; {', '.join(_FORMATS)} are supported")
        tensors[key] = StoredTensor.in_file(file, offset, shape, format)
        offset += format.row_bytes(math.prod(shape))
    return tensors


def _mxfp4(key: str, codes: StoredTensor, exponents: StoredTensor | None) -> StoredTensor:
    """From (experts, rows, blocks, 16) and (experts, rows, blocks), in GGUF's order."""
    bytes_alone = exponents and codes.format is exponents.format is _BYTES
    if not (exponents and bytes_alone and len(shape := exponents.shape) == 3 and codes.shape == (*shape, 16)):
        raise Error(f"the tensors {key}_blocks and _scales do not make an MXFP4 matrix")
    experts, rows, blocks = shape

    def read(start: int, stop: int) -> np.ndarray:
        pairs = codes.read(start * blocks, stop * blocks)  # a byte holds weights 2j and 2j + 1
        nibbles = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(-1, BLOCK)
        packed = nibbles[:, :16] | nibbles[:, 16:] << 4  # and now j and j + 16
        return np.hstack([exponents.read(start, stop).reshape(-1, 1), packed]).reshape(stop - start, -1)

    return StoredTensor((experts, rows, blocks * BLOCK), MXFP4, read)
