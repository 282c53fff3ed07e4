"""Which entry points are compiled together. A model loads only the libraries that its formats need."""

from collections.abc import Callable
from inspect import getmodule, isfunction
from types import ModuleType
from typing import Any

from ....quant.formats import FORMATS
from . import bandwidth, experts, extended, ladder, operators, quantize, rounding, sampling, threads, weights
from .attention import attention_kernels
from .matmul import matmul_kernels


def entry_points(library: str) -> list[Callable[..., Any]]:
    match library.split("-"):
        case ["matmul", weight_format]:
            return matmul_kernels(FORMATS[weight_format])
        case ["attention", precision]:
            return attention_kernels(precision)
        case ["common"]:
            return [*_kernels_in(operators), quantize.quantize_activations, sampling.sample]
        case ["extended"]:
            return _kernels_in(extended)
        case ["experts"]:
            return _kernels_in(experts)
        case ["bf16"]:
            return [quantize.narrow_activations]
        case ["threads"]:
            return [threads.lead, threads.follow]
        case ["quantize"]:
            return [weights.quantize_q8_0, weights.quantize_q4_0]
        case ["rounding"]:
            return [rounding.round_runs]
        case ["bandwidth"]:
            return [bandwidth.read_rows]
        case ["ladder", "scalar"]:
            return [ladder.naive, ladder.unrolled]
        case ["ladder", "simd"]:
            return [ladder.simd]
    raise LookupError(f"there is no library named {library}")


def _kernels_in(module: ModuleType) -> list[Callable[..., Any]]:
    """Every plain function of its own."""
    return [f for f in vars(module).values() if isfunction(f) and getmodule(f) is module]
