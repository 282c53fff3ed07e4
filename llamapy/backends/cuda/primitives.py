"""The real ones, or with NUMBA_ENABLE_CUDASIM=1 their stand-ins. No other module asks which."""

from typing import TYPE_CHECKING

from numba import cuda

if TYPE_CHECKING or not cuda.config.ENABLE_CUDASIM:
    from .hardware import check_gpu, dp4a, exchange, free_bytes, inline, kernel, matrix_products, recorded
else:
    from .simulated import check_gpu, dp4a, exchange, free_bytes, inline, kernel, matrix_products, recorded

__all__ = ["check_gpu", "dp4a", "exchange", "free_bytes", "inline", "kernel", "matrix_products", "recorded"]
