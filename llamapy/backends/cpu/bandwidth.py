"""Measure how fast a team can read memory."""

import time

import numpy as np

from ...quant.formats import BLOCK
from .abi import Rows
from .lowering import Call, constant
from .team import ThreadTeam

ROWS, WIDTH, PASSES = 8192, 16384, 16  # 512 MiB of floats: more than a cache holds


class BandwidthMeter:
    def __init__(self, threads: int) -> None:
        self._memory = np.ones((ROWS, WIDTH), np.float32)
        rows = Rows(self._memory, WIDTH, WIDTH)
        call = Call("bandwidth", "read_rows", (rows,), constant(ROWS), 1, constant(1))
        self._team = ThreadTeam([[call]], threads, BLOCK)

    def bytes_per_second(self) -> float:
        start = time.perf_counter()
        for _ in range(PASSES):
            self._team.run(0)
        return PASSES * self._memory.nbytes / (time.perf_counter() - start)
