"""Choosing a format for each of a checkpoint's weights, and converting them to it."""

from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np

from ..backends.cpu.native import load_libraries
from ..errors import Error
from ..formats.checkpoint import Checkpoint, StoredTensor
from ..formats.diagnose import about
from ..formats.naming import HUGGING_FACE, fused_in_gguf
from ..formats.targets import TARGETS
from ..progress import megabytes, notice
from ..quant.formats import BF16, BLOCK, F16, F32, MXFP4, Q4_0, Q8_0, Format
from ..quant.recipes import MIXES, fitting, matrix_format
from ..quant.tiles import Matrix, tile
from ..system.files import checksum_fits
from .rounding import NOT_STORABLE, round_rows

QUICK = Q8_0, Q4_0  # these have kernels of their own


def choose_formats(
    source: Checkpoint, dtype: str | None, target: str = "bin", calibrated: bool = False
) -> dict[str, Format]:
    """A format for each tensor: by `dtype`, or as stored, or wider where the target cannot hold that."""
    holds, formats, growth = TARGETS[target].holds, {}, Counter[tuple[Format, Format]]()
    leaders = {name: x[-1] for x in fused_in_gguf(source.config) for name in x} if dtype in MIXES else {}
    for name, tensor in source.tensors.items():
        wanted = (
            matrix_format(dtype, leaders.get(name, name), source.config, calibrated)
            if dtype
            else tensor.format
        )
        wanted = fitting(wanted, tensor.columns)
        wanted = MXFP4 if tensor.format is MXFP4 and wanted.quantized else wanted  # it was trained that way
        # A router is small, and a small error in it picks another expert.
        formats[name] = format = F32 if len(tensor.shape) == 1 or name.endswith(".router") else wanted
        if not holds(format, tensor.columns):
            # f16 errs far less than quantising does, but only f32 keeps every value as it is stored.
            narrow = dtype and holds(F16, tensor.columns)
            wider = F16 if narrow else F32
            if format is MXFP4 and holds(BF16, tensor.columns):  # bf16 has each of its values
                wider = BF16
            formats[name] = wider
            if format.quantized and not target.startswith("llama2c"):
                extra = wider.row_bytes(tensor.columns) - format.row_bytes(tensor.columns)
                growth[format, wider] += tensor.rows * extra
    for (format, wider), size in growth.items():
        cost = f"{megabytes(size)} more on disk"
        notice(
            f"{format.name} weights that do not fit the {target} format are widened to {wider.name}: {cost}"
        )
    return formats


def converted(source: Checkpoint, formats: dict[str, Format]) -> Checkpoint:
    """The same model, whose tensors are checked and converted as they are read."""

    def read(name: str, start: int, stop: int) -> np.ndarray:
        tensor, format = source.tensors[name], formats[name]
        with about(source.files[0]):
            if format is tensor.format and format is not F32:
                return tensor.read(start, stop)
            try:
                return encode(tensor.values(start, stop), format)
            except Error as error:
                raise Error(f"cannot convert the tensor {name}: {error}") from None

    tensors = {}
    for name, tensor in source.tensors.items():
        format, kept = formats[name], formats[name] is tensor.format
        if format.quantized and not kept:
            load_libraries(
                "quantize" if format in QUICK else "rounding"
            )  # here, where Ctrl-C can reach the compiler
        with about(source.files[0]):
            if _all_zeros(tensor) and not HUGGING_FACE.key(name, source.config.family).endswith(
                ("bias", "sinks")
            ):
                remedy = "get the model again"
                raise Error(f"the tensor {name} is all zeros, as in an unfinished download; {remedy}")
        tiled = tensor.tiled if kept else None
        tensors[name] = StoredTensor(tensor.shape, format, partial(read, name), tiled)
    if source.checksummed is not None and not checksum_fits(source.checksummed):
        raise Error(f"{source.files[0]}: the file is damaged, as its checksum shows; get or export it again")
    return replace(source, tensors=tensors)


def _all_zeros(tensor: StoredTensor) -> bool:
    if tensor.tiled:
        return not (tensor.tiled.data[:64].any() or tensor.tiled.data.any())
    return not any(tensor.read(*rows).any() for rows in [(0, 1), *tensor.chunks()])


def encode(values: np.ndarray, format: Format) -> np.ndarray:
    """(rows, columns) float32 as stored rows, (rows, bytes)."""
    if format.quantized:
        if values.shape[1] % BLOCK:
            values = np.pad(values, [(0, 0), (0, -values.shape[1] % BLOCK)])
        values = np.ascontiguousarray(values, np.float32)
        if format not in QUICK:
            return round_rows(values, format)
        rows = np.empty((len(values), format.row_bytes(values.shape[1])), np.uint8)
        kernels = load_libraries("quantize")["quantize"]
        fits = kernels.call(f"quantize_{format.name}", rows, values, values.size)
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            rows = np.ascontiguousarray(values, _float_type(format))
            fits = bool(np.isfinite(rows).all())
    if not fits:
        raise Error(NOT_STORABLE)
    return rows.view(np.uint8)


def matrix_of(values: np.ndarray, format: Format = F32) -> Matrix:
    """(outputs, inputs) numbers, as weights that the kernels can read."""
    return Matrix(format, values.shape, tile(format, encode(values.astype(np.float32), format)))


def _float_type(format: Format) -> type:
    if format is BF16:
        from ml_dtypes import bfloat16  # NumPy has none, and this library is slow to import

        return bfloat16
    return np.float16 if format is F16 else np.float32
