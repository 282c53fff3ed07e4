"""Running a stranger's template or schema in a helper process, which is killed if it takes too much.

A few lines of either can take hours or all the memory, and a thread cannot be stopped. Helpers are kept
for the next call. Arguments and results are plain data.
"""

import atexit
import faulthandler
import marshal
import os
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from importlib import import_module
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, Any

from .errors import Error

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
    helper = helper or _Helper()
    succeeded, result = helper.call(f"{__package__}.{module}", function, arguments)
    idle.append(helper)
    if not succeeded:
        raise Failed(result)
    return result


class _Helper:
    def __init__(self) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-P", "-m", __name__]
        # In a session of its own, or Ctrl-C would end it.
        self._process: Any = Popen(
            command, env=environment, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True
        )
        self._cause = "it crashed"

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, *request: Any) -> tuple[bool, Any]:
        answered = threading.Event()
        try:
            _send(self._process.stdin, request)
            threading.Thread(target=self._watch, args=[answered], daemon=True).start()
            return _receive(self._process.stdout)
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError | OSError):
                raise Failed(self._cause) from None
            raise
        finally:
            answered.set()

    def _watch(self, answered: threading.Event) -> None:
        if answered.wait(0.1):
            return
        import psutil

        with suppress(psutil.Error):
            process = psutil.Process(self._process.pid)
            start = sum(process.cpu_times()[:2])
            while not answered.wait(0.02):
                if sum(process.cpu_times()[:2]) - start > MAX_SECONDS:
                    self._cause = f"it takes over {MAX_SECONDS} seconds"
                elif process.memory_info().rss > MAX_BYTES:
                    self._cause = f"it takes over {MAX_BYTES >> 20:,} MiB of memory"
                else:
                    continue
                return process.kill()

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
    while True:  # until the pipe closes
        module, function, arguments = _receive(sys.stdin.buffer)
        faulthandler.dump_traceback_later(ORPHAN_SECONDS, exit=True)
        try:
            reply = True, getattr(import_module(module), function)(*arguments)
        except Exception as error:  # a template can cause any
            reply = False, " ".join(str(error).split())[:300] or type(error).__name__
        faulthandler.cancel_dump_traceback_later()
        _send(sys.stdout.buffer, reply)


if __name__ == "__main__":
    _serve()
