"""Measure how fast the team can read memory."""

import time

import numpy as np

from ...quant import BLOCK
from .abi import Rows
from .lowering import Call, constant
from .team import ThreadTeam


def read_bandwidth(threads: int) -> float:
    """Bytes a second, over more memory than a cache holds. The best of a few passes."""
    rows, width = 8192, 16384
    memory = np.ones((rows, width), np.float32)
    call = Call("bandwidth", "read_rows", (Rows(memory, width, width),), constant(rows), 1, constant(1))
    team = ThreadTeam([call], threads, BLOCK)
    times = []
    for _ in range(8):
        start = time.perf_counter()
        team.run()
        times.append(time.perf_counter() - start)
    team.close()
    return memory.nbytes / min(times)
