"""Running a stranger's template or schema in a helper process, which is killed if it takes too much.

A few lines of either can take hours or all the memory, and a thread cannot be stopped. Helpers are kept
for the next call. Arguments and results are plain data.
"""

import atexit
import marshal
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from importlib import import_module
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, Any

from ..errors import Error

MAX_SECONDS = 3  # of CPU time, so that a busy machine refuses no more than an idle one
MAX_BYTES = 1 << 30
ORPHAN_SECONDS = 30  # after which a helper gives up by itself, should its parent have been killed


class Failed(Error):
    """The function raised an exception, or went over a limit."""


def call_isolated(module: str, function: str, *arguments: Any) -> Any:
    """`module` is one of ours that is quick to import."""
    idle = _idle[os.getpid()]  # a forked child must not talk to its parent's
    helper = None
    with suppress(IndexError):
        while not (helper := idle.pop()).is_alive():
            helper = None
    helper = helper or _Helper(module)
    succeeded, result = helper.call(module, function, arguments)
    idle.append(helper)
    if not succeeded:
        raise Failed(result)
    return result


def start_helper(module: str) -> None:
    """Ahead of the first call, which then need not wait for a process and its imports."""
    _idle[os.getpid()].append(_Helper(module))


class _Helper:
    def __init__(self, module: str) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-P", "-m", __name__, module]
        # In a session of its own, or Ctrl-C would end it.
        pipes: Any = {"stdin": PIPE, "stdout": PIPE, "stderr": DEVNULL}
        self._process: Any = Popen(command, env=environment, start_new_session=True, **pipes)
        self._cause = "it crashed"
        self._phase = 0  # counts up, and is odd during a call
        self._watched, self._lock = False, threading.Lock()

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, *request: Any) -> tuple[bool, Any]:
        try:
            with self._lock:
                self._phase += 1
                if not self._watched:
                    self._watched = True
                    threading.Thread(target=self._watch, daemon=True).start()
            _send(self._process.stdin, request)
            return _receive(self._process.stdout)
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError | OSError):
                raise Failed(self._cause) from None
            raise
        finally:
            self._phase += 1

    def _watch(self) -> None:
        """For as long as calls keep coming: starting a thread takes longer than most of them do."""
        while True:
            phase = self._phase
            time.sleep(0.05)
            with self._lock:
                if self._phase == phase and phase % 2 == 0:
                    self._watched = False
                    return
            if self._phase == phase:
                self._limit(phase)

    def _limit(self, phase: int) -> None:
        import psutil

        with suppress(psutil.Error):
            process = psutil.Process(self._process.pid)
            start = sum(process.cpu_times()[:2])
            while self._phase == phase:
                if sum(process.cpu_times()[:2]) - start > MAX_SECONDS:
                    self._cause = f"it takes over {MAX_SECONDS} seconds"
                    return process.kill()
                if process.memory_info().rss > MAX_BYTES:
                    self._cause = f"it takes over {MAX_BYTES >> 20:,} MiB of memory"
                    return process.kill()
                time.sleep(0.02)

    def close(self) -> None:
        with suppress(OSError), self._process:
            self._process.kill()


_idle: defaultdict[int, list[_Helper]] = defaultdict(list)  # by the process that started them


@atexit.register
def _close_idle() -> None:
    for helper in _idle[os.getpid()]:
        helper.close()


def _send(pipe: IO[bytes], value: Any) -> None:
    marshal.dump(marshal.dumps(value), pipe)  # as one block of bytes, which is read at once
    pipe.flush()


def _receive(pipe: IO[bytes]) -> Any:
    return marshal.loads(marshal.load(pipe))


def _serve() -> None:
    import_module(f"..{sys.argv[1]}", __package__)
    alarm = getattr(signal, "alarm", lambda _: 0)  # Windows has none
    while True:  # until the pipe closes
        module, function, arguments = _receive(sys.stdin.buffer)
        alarm(ORPHAN_SECONDS)
        try:
            reply = True, getattr(import_module(f"..{module}", __package__), function)(*arguments)
        except Exception as error:  # a template can cause any
            reply = False, " ".join(str(error).split())[:300] or type(error).__name__
        alarm(0)
        _send(sys.stdout.buffer, reply)


if __name__ == "__main__":
    _serve()
