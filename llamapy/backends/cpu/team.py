"""The Python side of the thread team: its memory, and helpers that sleep while there is no work."""

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from queue import SimpleQueue

import numpy as np

from ...quant.formats import aligned_zeros, padded
from ...system.forking import reset_in_children
from .abi import COUNTER_STRIDE, Instruction, Team, words
from .lowering import Call
from .native import load_libraries


class ThreadTeam:
    """Runs any of a few lists of calls on `threads` threads, the caller's among them."""

    def __init__(self, programs: list[list[Call]], threads: int, scratch_floats: int) -> None:
        calls, self._chosen = [call for program in programs for call in program], np.zeros(2, np.int64)
        self._bounds = list(pairwise(accumulate(map(len, programs), initial=0)))
        libraries = load_libraries("threads", *sorted({x.library for c in calls for x in (c, c.inner) if x}))

        def address(call: Call) -> int:
            return libraries[call.library].address(call.kernel)

        # All arguments in one array: a step's weights flush the caches, and a stream is quickly read again.
        packed = [words([address(c.inner), c.arguments] if c.inner else c.arguments) for c in calls]
        arguments = np.frombuffer(b"".join(packed), np.uint8)
        addresses = accumulate(map(len, packed), initial=arguments.ctypes.data)
        instructions = words(
            Instruction(address(c), own, c.rows, c.rows_per_job, c.parts, c.waits, *c.next_tiles)
            for c, own in zip(calls, addresses, strict=False)
        )
        scratch_stride = padded(scratch_floats)
        scratch = aligned_zeros(threads * scratch_stride * 4)
        counters = aligned_zeros((3 + threads) * COUNTER_STRIDE * 8).reshape(3 + threads, -1)
        table = np.frombuffer(instructions, np.int64)
        team = Team(threads, table, self._chosen, scratch, scratch_stride, _give_way(), *counters[:4])
        self._memory = calls, arguments, team  # all that the addresses point into
        self._lead = partial(libraries["threads"].function("lead"), words([team]))

        # Helpers hold no reference to this object, so that dropping it dismisses them.
        follow = partial(libraries["threads"].call, "follow", team)
        self._helpers = [Helper(partial(follow, me)) for me in range(1, threads)]
        self.close = weakref.finalize(self, _dismiss, self._helpers, team.step.view(np.int64))
        # A forked child has no helpers, and the leader must not wait for one that was just looking in.
        reset_in_children(self, lambda _: team.helpers.fill(0))

    def run(self, program: int) -> None:
        self._chosen[0], self._chosen[1] = self._bounds[program]
        for helper in self._helpers:
            if helper.inbox.empty():
                helper.inbox.put(True)
        self._lead()


class Helper(threading.Thread):
    def __init__(self, follow: Callable[[], int]) -> None:
        super().__init__(name="llamapy", daemon=True)
        self.inbox: SimpleQueue[bool] = SimpleQueue()  # True: steps are coming. False: no more will
        self._follow = follow
        self.start()

    def run(self) -> None:
        while self.inbox.get():
            self._follow()


def _dismiss(helpers: list[Helper], step: np.ndarray) -> None:
    step[0] = -(2**62)
    for helper in helpers:
        helper.inbox.put(False)
    for helper in helpers:
        if helper is not threading.current_thread():  # the garbage collector runs on any thread
            helper.join(timeout=1)  # at exit, the memory that it spins on is about to go


def _give_way() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
