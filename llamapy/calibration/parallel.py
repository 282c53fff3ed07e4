"""Sharing out work that mixes NumPy's products with our kernels, which take one thread each."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any


def in_parallel[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> list[Result]:
    with one_blas_thread(), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def one_blas_thread() -> AbstractContextManager[Any]:
    return _blas_libraries().limit(limits=1, user_api="blas")


@cache
def _blas_libraries() -> Any:
    import scipy.linalg  # noqa: F401  (it brings a library of its own, which must be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
