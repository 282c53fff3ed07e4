"""The ways in which a Hugging Face folder may be quantised: FP8 and MXFP4 are read, and the others named."""

import math
import re
from functools import cache
from typing import Any

import numpy as np

from ...errors import Error
from ...quant.formats import BLOCK, Format
from .. import views
from ..checkpoint import StoredTensor, Tensors
from ..diagnose import check_settings

REMEDY = "use the unquantised weights, or GGUF"
# By safetensors' names. Each format has the name of its type in `ml_dtypes`.
FP8_FORMATS = {
    dtype: Format(f"float8_{name}", 24, (("values", np.uint8, BLOCK),))
    for dtype, name in {"F8_E4M3": "e4m3fn", "F8_E5M2": "e5m2", "F8_E8M0": "e8m0fnu"}.items()
}
# These are for rounding activations and the KV cache to FP8, which we do not do.
_UNUSED = re.compile(r"[._](input|output|activation|q|k|v|kv|prob)_(scale(_ub)?|zero_point)$")


def check_quantization(settings: dict[str, Any]) -> None:
    """`settings` are those of config.json."""
    if isinstance(mlx := settings.get("quantization"), dict) and "bits" in mlx:
        raise Error(f"MLX's quantisation is not supported; {REMEDY}")
    with check_settings(settings):
        if name := _unreadable(_method(settings)):
            raise Error(f"quantization_config ({name:.80}) is not supported; {REMEDY}")


def stores_fp8(settings: dict[str, Any]) -> bool:
    """For settings that have passed `check_quantization`."""
    return _method(settings).get("quant_method") not in (None, "mxfp4")


def _method(settings: dict[str, Any]) -> dict[str, Any]:
    method = settings.get("quantization_config") or settings.get("compression_config") or {}
    return method if isinstance(method, dict) else {"quant_method": method}


def _schemes(method: dict[str, Any]) -> list[dict[str, Any]]:
    """How compressed-tensors quantises the weights of each group of layers."""
    return [
        group["weights"] for group in (method.get("config_groups") or {}).values() if group.get("weights")
    ]


def _unreadable(method: dict[str, Any]) -> str | None:
    """Its name, unless we read it."""
    name = str(method.get("quant_method", "bitsandbytes" if "load_in_8bit" in method else "unnamed"))
    if not method or name in ("mxfp4", "fp8", "fbgemm_fp8"):
        return None
    if name != "compressed-tensors":
        return name
    for scheme in _schemes(method):
        if (kind := f"{scheme['type']}{scheme['num_bits']}") != "float8":
            return f"{name}, {method.get('format')} {kind}"
        if scheme.get("symmetric") is False:
            return f"{name} with zero points"
    if (sparsity := (method.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"{name}, {sparsity}"
    return f"{name} with transform_config" if method.get("transform_config") else None


def is_fp8(tensor: StoredTensor) -> bool:
    return tensor.format in FP8_FORMATS.values()


def without_fp8(stored: Tensors, settings: dict[str, Any]) -> Tensors:
    """Each FP8 matrix is multiplied by its scales as it is read, and comes in float32."""
    with check_settings(settings):
        method = _method(settings)
        sizes = [method.get("weight_block_size"), *(x.get("block_structure") for x in _schemes(method))]
        height, width = map(int, next(filter(None, sizes), (128, 128)))
    tensors = {key: tensor for key, tensor in stored.items() if not _UNUSED.search(key)}
    for key, tensor in stored.items():
        if is_fp8(tensor) and not key.endswith(("_scale", "_scale_inv")):
            # In spite of its name, the second is a factor too.
            scales = tensors.pop(f"{key}_scale", None) or tensors.pop(f"{key}_scale_inv", None)
            if not scales or len(tensor.shape) < 2:
                raise Error(f"the tensor {key!r} is FP8, but is no matrix with a scale; {REMEDY}")
            tensors.pop(f"{key}_zero_point", None)  # zeros, which older versions of compressed-tensors saved
            tensors[key] = _scaled(key, tensor, scales, (height, width))
    return tensors


def _scaled(key: str, codes: StoredTensor, scales: StoredTensor, block: tuple[int, int]) -> StoredTensor:
    """The scales are a grid over each matrix: one cell, a cell for each row, or one for each block."""
    *experts, height, columns = codes.shape
    grid = (*codes.shape[:-2], 1, 1) if math.prod(scales.shape) == 1 else scales.shape
    grid += (1,) * (len(codes.shape) - len(grid))
    cell = list(map(_cell_size, (height, columns), grid[-2:], block, strict=True))
    if list(grid[:-2]) != experts or not all(cell):
        raise Error(f"the tensor {key!r} is {codes.shape}, which its scales of {scales.shape} do not cover")

    def read(start: int, stop: int) -> np.ndarray:
        expert, row = np.divmod(np.arange(start, stop), height)
        all_scales = _decoded(scales, 0, scales.rows)
        cells = np.resize(all_scales, grid).reshape(-1, *grid[-2:])[expert, row // cell[0]]
        return _decoded(codes, start, stop) * cells.repeat(cell[1], axis=1)[:, :columns]

    return views.computed(codes.shape, read)


def _cell_size(length: int, cells: int, block: int) -> int:
    """Along one side of a matrix; 0 if so many cells do not fit. Only a last block may be cut short."""
    if block > 0 and cells == -(-length // block):
        return min(block, length)
    return length // cells if cells and length % cells == 0 else 0


def _decoded(tensor: StoredTensor, start: int, stop: int) -> np.ndarray:
    if tensor.format.row_bytes(1) > 1:
        return tensor.values(start, stop)
    name = tensor.format.name if is_fp8(tensor) else "float8_e8m0fnu"  # plain bytes are exponents too
    return _numbers(name).take(tensor.read(start, stop))


@cache
def _numbers(name: str) -> np.ndarray:
    """(256,) float32: what each byte stands for."""
    import ml_dtypes

    return np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name)).astype(np.float32)
