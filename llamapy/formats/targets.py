"""The formats that a model can be written in: which weights each can hold, and the files that it makes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..errors import Error
from ..quant.formats import F32, Format
from ..quant.recipes import DTYPES
from ..system.files import Part
from . import bin, llama2c_writer
from .checkpoint import Checkpoint

type Files = dict[Path, list[Part]]


class Target(NamedTuple):
    dtypes: tuple[str, ...]  # that a user may ask for
    holds: Callable[[Format, int], bool]  # a matrix of that format with so many columns
    files: Callable[[Checkpoint, Path], Files]


def _bin(source: Checkpoint, output: Path) -> Files:
    return {output: bin.write(source)}


def _gguf(source: Checkpoint, output: Path) -> Files:
    from .gguf import writer

    return {output: writer.write(source)}


def _hf(source: Checkpoint, output: Path) -> Files:
    from .hf import writer

    return writer.write(source, output)


def _llama2c(version: int, source: Checkpoint, output: Path) -> Files:
    if output.name.lower() in ("", "tokenizer.bin"):
        raise Error("the tokenizer is written as tokenizer.bin beside the model; choose another name")
    model, tokenizer = llama2c_writer.write(version, source)
    return {output: model, output.with_name("tokenizer.bin"): [Part.of(tokenizer)]}


TARGETS = {
    "bin": Target(DTYPES, lambda format, _: True, _bin),
    "gguf": Target(
        DTYPES, lambda format, columns: not format.quantized or columns % format.columns == 0, _gguf
    ),
    "hf": Target(DTYPES[:3], lambda format, _: not format.quantized, _hf),
    # Version 2 quantises in a way of its own, from f32.
    **{
        f"llama2c-v{version}": Target((dtype,), lambda format, _: format is F32, partial(_llama2c, version))
        for version, dtype in enumerate(("f32", "f32", "q8_0"))
    },
}
