"""The kernels: ordinary Python, compiled by numba, over the primitives of `language` and `simd`.

They check no bounds, and neither raise nor allocate. Every sum has one fixed order, and a multiply is
fused with an add only where `fma` says so. That is why a result has the same bits however the work is
cut into threads, jobs and batches.
"""
