"""Sharing out work that mixes NumPy's products with our kernels, which take one thread each."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor


def in_parallel[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> list[Result]:
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))
