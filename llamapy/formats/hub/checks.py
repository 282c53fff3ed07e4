"""Whether a model would run here, as far as that shows without its weights."""

import math
from pathlib import Path

from ...errors import Error
from ...families.assembly import tensor_shapes
from ...quant.recipes import usual_format
from ..diagnose import read_json
from ..gguf import header, reader, vocabulary
from ..hf.quantization import stores_fp8
from ..hf.settings import read_config
from ..hf.tokenizer import read_tokenizer
from .needs import Needs


def check_folder(folder: Path, weight_bytes: int, needs: Needs) -> None:
    """It has all the small files."""
    parameters = 0
    if settings := read_json(folder / "config.json"):
        config = read_config(settings)
        if needs.tokenizer:
            read_tokenizer(folder, None, config.vocab_size)
        if needs.memory:
            parameters = sum(math.prod(shape) for _, shape in tensor_shapes(config))
        if stores_fp8(settings):  # which is run in 16 bits
            weight_bytes = max(weight_bytes, 2 * parameters)
    check_size(weight_bytes, parameters, needs)


def check_gguf(found: header.Header, weight_bytes: int, needs: Needs) -> None:
    """By the header of its first file."""
    reader.family_of(found.keys)
    for tensor in found.tensors:
        reader.format_of(tensor)
    if needs.tokenizer:
        vocabulary.read_tokenizer(found.keys)
    check_size(weight_bytes, sum(math.prod(tensor.shape) for tensor in found.tensors), needs)


def check_size(weight_bytes: int, parameters: int, needs: Needs) -> None:
    """`parameters` may be too few, if they are not all known."""

    def size(quantize: str | None) -> int:
        return usual_format(quantize).row_bytes(parameters) if quantize else weight_bytes

    if needs.memory and size(needs.quantize) > needs.memory:
        fitting = [name for name in ("q8_0", "q4_0") if 0 < size(name) < needs.memory * 0.9]
        remedy = f"give --quantize {fitting[0]}" if fitting else "choose a smaller model or type"
        sizes = f"{size(needs.quantize) / 1e9:,.1f} GB, but this machine has {needs.memory / 1e9:,.1f} GB"
        raise Error(f"its weights would take {sizes} of memory; {remedy}")
