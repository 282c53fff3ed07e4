"""Measure how fast the GPU's memory is, by the driver's own copy."""

import time

import numpy as np
from numba import cuda

BYTES, PASSES = 128 << 20, 64  # of each of two arrays: together more than a cache holds


class CopyMeter:
    def __init__(self) -> None:
        self._stream = cuda.stream()
        self._arrays = [cuda.to_device(np.ones(BYTES, np.uint8), self._stream) for _ in range(2)]

    def bytes_per_second(self) -> float:
        """Those read and those written."""
        self._stream.synchronize()
        start = time.perf_counter()
        for _ in range(PASSES):
            self._arrays[0].copy_to_device(self._arrays[1], self._stream)
        self._stream.synchronize()
        return 2 * PASSES * BYTES / (time.perf_counter() - start)
