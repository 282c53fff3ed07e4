"""Stand-ins for `hardware.py` under numba's simulator, where each GPU thread is a Python thread."""

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from queue import SimpleQueue
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.simulator import kernelapi

sys.setswitchinterval(2e-4)  # the simulator spins while its threads wait for the GIL

_mail: dict[tuple[int, int], SimpleQueue[Any]] = {}  # by (sender, receiver)


def _new_array(shape: Any, dtype: type) -> np.ndarray:
    """A GPU's fresh memory holds anything. NaN shows if a kernel uses what it has not written."""
    return np.full(shape, np.nan, dtype)


def _shared_array(simulator: Any, shape: Any, dtype: type) -> np.ndarray:
    """The simulator's own has a race, in which two threads of a block each make the array for themselves."""
    caller, block = sys._getframe(1), tuple(threading.current_thread().blockIdx)  # type: ignore[attr-defined]
    key = block, caller.f_code, caller.f_lineno
    return simulator._allocations.setdefault(key, _new_array(shape, dtype))


kernelapi.FakeCUDAShared.array = _shared_array
kernelapi.FakeCUDALocal.array = staticmethod(_new_array)


def inline(function: Callable[..., Any]) -> Any:
    return cuda.jit(function, device=True) if "cuda" in function.__code__.co_names else function  # quicker


def kernel(max_threads: int) -> Callable[[Callable[..., None]], Any]:
    return cuda.jit


def dp4a(a: Any, b: Any, total: Any) -> Any:
    ours, theirs = np.array([[a], [b]], np.uint32).view(np.int8).astype(np.int32)
    return total + ours @ theirs


def exchange(value: Any, distance: int) -> Any:
    me = threading.current_thread().thread_id  # type: ignore[attr-defined]
    _mail.setdefault((me, me ^ distance), SimpleQueue()).put(value)
    return _mail.setdefault((me ^ distance, me), SimpleQueue()).get(timeout=60)


def check_gpu() -> None:
    pass


def free_bytes() -> int:
    return 8 << 30


def matrix_products(stream: Any, workspace: Any) -> AbstractContextManager[Callable[[Any, Any, Any], None]]:
    def gemm(a: Any, b: Any, out: Any) -> None:
        out[...] = np.matmul(a.copy_to_host(), b.copy_to_host(), dtype=np.float32)

    return nullcontext(gemm)


def recorded(stream: Any, launch: Callable[[], None]) -> Callable[[], None]:
    return launch
