"""The Python side of the thread team: its memory, and helpers that sleep while there is no work."""

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import numpy as np

from ...quant import aligned_zeros, padded
from .abi import COUNTER_STRIDE, Instruction, Team, words
from .lowering import Call
from .native import load_libraries


class ThreadTeam:
    """Runs a list of calls on `threads` threads, the caller's among them."""

    def __init__(self, calls: list[Call], threads: int, scratch_floats: int) -> None:
        libraries = load_libraries("threads", *sorted({call.library for call in calls}))
        # All arguments in one array: a step's weights flush the caches, and a stream is quickly read again.
        packed = [words(call.arguments) for call in calls]
        arguments = np.frombuffer(b"".join(packed), np.uint8)
        addresses = accumulate(map(len, packed), initial=arguments.ctypes.data)
        program = words(
            Instruction(libraries[c.library].address(c.kernel), address, c.rows, c.rows_per_job, c.parts, c.waits, *c.next_tiles)
            for c, address in zip(calls, addresses, strict=False)
        )
        scratch_stride = padded(scratch_floats)
        scratch = aligned_zeros(threads * scratch_stride * 4)
        counters = aligned_zeros((3 + threads) * COUNTER_STRIDE * 8).reshape(3 + threads, -1)
        team = Team(
            threads,
            np.frombuffer(program, np.int64),
            len(calls),
            scratch,
            scratch_stride,
            _give_way(),
            *counters[:4],
        )
        self._memory = calls, arguments, team  # all that the addresses point into
        self._lead = partial(libraries["threads"].function("lead"), words([team]))

        # Helpers hold no reference to this object, so that dropping it dismisses them.
        self._wakeups = [threading.Event() for _ in range(1, threads)]
        closed = threading.Event()
        helpers = [
            threading.Thread(
                target=_help,
                args=(partial(libraries["threads"].call, "follow", team, me), wakeup, closed),
                name=f"llamapy-{me}",
                daemon=True,
            )
            for me, wakeup in enumerate(self._wakeups, 1)
        ]
        self.close = weakref.finalize(self, _dismiss, closed, self._wakeups)
        for helper in helpers:
            helper.start()

    def run(self) -> None:
        for wakeup in self._wakeups:
            if not wakeup.is_set():
                wakeup.set()
        self._lead()


def _help(follow: Callable[[], int], wakeup: threading.Event, closed: threading.Event) -> None:
    while not closed.is_set():
        wakeup.wait()
        wakeup.clear()
        follow()


def _dismiss(closed: threading.Event, wakeups: list[threading.Event]) -> None:
    closed.set()
    for wakeup in wakeups:
        wakeup.set()


def _give_way() -> int:
    function = (
        ctypes.windll.kernel32.SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    )
    return ctypes.cast(function, ctypes.c_void_p).value or 0
