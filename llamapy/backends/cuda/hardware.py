"""All that numba's simulator cannot run. `simulated.py` has a stand-in for each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from cuda.core import Stream
from llvmlite import ir
from numba import cuda
from numba.cuda.cudadrv.driver import CudaAPIError, driver
from numba.cuda.cudadrv.error import CudaSupportError
from numba.cuda.extending import intrinsic
from nvmath import CudaDataType
from nvmath.bindings import cublas

from ...errors import Error

inline = cuda.jit(device=True, forceinline=True, lto=False)


def kernel(max_threads: int) -> Callable[[Callable[..., None]], Any]:
    """For blocks of up to that many threads, with 64 registers each. Left to itself, the compiler makes do
    with 32, by waiting for each few loads before it starts the next."""
    return cuda.jit(launch_bounds=(max_threads, 1024 // max_threads), lto=False)  # run the tested PTX


@intrinsic
def dp4a(_: Any, a: Any, b: Any, total: Any) -> Any:
    """total + the dot product of two words' four signed bytes"""
    word, types = ir.IntType(32), cuda.types

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        signature = ir.FunctionType(word, [word] * 3)
        return builder.asm(signature, "dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", arguments, False)

    return types.int32(types.uint32, types.uint32, types.int32), emit


@inline
def exchange(value: Any, distance: int) -> Any:
    """The value of the lane whose number is this one's xor `distance`."""
    return cuda.shfl_xor_sync(0xFFFFFFFF, value, distance)


def check_gpu() -> None:
    try:
        if (version := driver.get_version()) < (13, 0):
            raise Error("the NVIDIA driver is for CUDA {}.{}, but 13.0 is needed; update it".format(*version))
        if (capability := cuda.current_context().device.compute_capability) < (7, 5):
            raise Error("the GPU's compute capability is {}.{}, but 7.5 is needed".format(*capability))
    except (CudaSupportError, CudaAPIError) as error:
        cause = " ".join(str(error).split())
        cause = "no NVIDIA driver is installed" if "cannot be found" in cause else cause
        cause = "the NVIDIA driver finds no GPU" if "NO_DEVICE" in cause else cause
        raise Error(f"cannot use the device 'cuda': {cause}") from None


def free_bytes() -> int:
    cuda.current_context().memory_manager.deallocations.clear()  # numba puts off freeing
    return cuda.current_context().get_memory_info().free


_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)
_TYPES = {2: CudaDataType.CUDA_R_16F, 4: CudaDataType.CUDA_R_32F}  # by size


@contextmanager
def matrix_products(stream: Any, workspace: Any) -> Iterator[Callable[[Any, Any, Any], None]]:
    """Yields `gemm(a, b, out)`, which queues `out = a @ b`. Sums are float32."""
    try:
        handle = cublas.create()
    except (cublas.cuBLASError, RuntimeError) as error:
        raise Error(f"cannot start cuBLAS: {str(error).splitlines()[0]}") from None

    def gemm(a: Any, b: Any, out: Any) -> None:
        # cuBLAS reads a matrix column by column, so to it this is out.T = b.T @ a.T.
        plain, sizes = cublas.Operation.N, (b.shape[1], *a.shape)
        operands = _ONE.ctypes.data, *_matrix(b), *_matrix(a), _ZERO.ctypes.data, *_matrix(out)
        method = cublas.ComputeType.COMPUTE_32F, cublas.GemmAlgo.DFALT
        cublas.gemm_ex(handle, plain, plain, *sizes, *operands, *method)

    try:
        cublas.set_stream(handle, int(stream.handle))
        cublas.set_workspace(handle, _address(workspace), workspace.nbytes)  # so that it never allocates
        yield gemm
    finally:
        cublas.destroy(handle)


def recorded(stream: Any, launch: Callable[[], None]) -> Callable[[], None]:
    """What `launch` queues, as a CUDA graph: one call queues it all again."""
    queue = Stream.from_handle(int(stream.handle))
    with cuda.defer_cleanup():  # freeing memory would spoil the recording
        builder = queue.create_graph_builder().begin_building("relaxed")
        try:
            launch()
        finally:
            builder.end_building()
    graph = builder.complete()
    return lambda: graph.launch(queue)


def _matrix(array: Any) -> tuple[int, int, int]:
    return _address(array), _TYPES[array.dtype.itemsize], array.strides[0] // array.dtype.itemsize


def _address(array: Any) -> int:
    return array.__cuda_array_interface__["data"][0]
