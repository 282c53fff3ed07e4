"""The CPU back end.

`kernels/` is the numba code. `build` compiles it in a process of its own, and `native` caches and loads
the machine code, so nothing else here imports numba.
"""
