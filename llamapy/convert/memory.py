"""Putting a checkpoint's weights in memory, as the kernels read them."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from ..backends.cpu.machine import usable_cores
from ..formats.bin import kernel_order
from ..formats.checkpoint import Tensors
from ..progress import Progress
from ..quant.formats import aligned_zeros
from ..quant.tiles import Matrix, NamedArray, Weight
from ..system.files import Part

MAX_THREADS = 8  # more would only wait for the disk, or for the interpreter


def made_in_order(parts: list[Part]) -> Generator[np.ndarray]:
    """Each part's bytes, while other threads make the next few."""
    threads = min(usable_cores(), MAX_THREADS)
    pending: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for part in parts:
            pending.append(pool.submit(part.make))
            if len(pending) > 4 * threads:
                yield pending.popleft().result().ravel().view(np.uint8)
        while pending:
            yield pending.popleft().result().ravel().view(np.uint8)


def _made_in(place: np.ndarray, part: Part) -> np.ndarray:
    """The thread that makes a part also copies it, since new memory is slow to touch."""
    place[:] = part.make().ravel().view(np.uint8)
    return place


def load_tensors(tensors: Tensors, progress: Progress) -> dict[str, Weight]:
    """Tiles that a file has stay where they are mapped. The rest go into one allocation."""
    loose = {name: tensor for name, tensor in tensors.items() if len(tensor.shape) > 1 and not tensor.tiled}
    parts = [part for tensor in loose.values() for part in kernel_order(tensor)]
    ends = list(accumulate(part.size for part in parts))
    memory = aligned_zeros(sum(ends[-1:]))
    placed = [
        Part(x.size, partial(_made_in, memory[end - x.size : end], x))
        for x, end in zip(parts, ends, strict=True)
    ]
    for _, end in zip(made_in_order(placed), ends, strict=True):
        progress("converting", end, len(memory))

    weights: dict[str, Weight] = {}
    for name, tensor in tensors.items():
        if name in loose:
            data, memory = np.split(memory, [tensor.format.nbytes(tensor.shape)])
            weights[name] = Matrix(tensor.format, tensor.shape, data, name)
        elif tensor.tiled:
            weights[name] = replace(tensor.tiled, name=name)
        else:
            weights[name] = vector = tensor.array().view(NamedArray)
            vector.name = name
    return weights
