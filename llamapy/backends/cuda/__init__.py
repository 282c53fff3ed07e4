"""The CUDA back end. Importing its modules imports `numba-cuda`, so that waits until it is asked for.

`docs/gpu.md` describes it, and says what has been run where.
"""
