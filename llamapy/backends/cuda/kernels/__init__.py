"""The numba code that runs on the GPU. A *warp* is 32 threads in lockstep, its *lanes*."""
