"""How threads share an engine that has no thread of its own."""

import threading
from collections.abc import Callable

from ..system.forking import reset_in_children


class Turns:
    def __init__(self) -> None:
        self._reset()
        reset_in_children(self, Turns._reset)

    def _reset(self) -> None:
        self._stepper: int | None = None  # the thread that is running a step
        self._step_ended = threading.Condition()

    def run_or_wait(self, step: Callable[[], None]) -> None:
        """If another thread is running a step, only wait for it: that step serves our request too."""
        with self._step_ended:
            if self._stepper not in (None, threading.get_ident()):
                self._step_ended.wait()
                return
            self._stepper = threading.get_ident()
        try:
            step()
        finally:
            with self._step_ended:
                self._stepper = None
                self._step_ended.notify_all()
