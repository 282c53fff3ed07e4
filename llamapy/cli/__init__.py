"""The `llamapy` command. Results go to standard output, and all else to standard error."""

import gc
import logging
import os
import sys
from importlib import import_module

from ..errors import Error
from ..progress import printable
from ..system.inputs import Inputs
from .arguments import parse


class NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The stream is looked up each time, because a progress bar replaces it.
        print(printable(record.getMessage()), file=sys.stderr)


def main(argv: list[str] | None = None) -> int:
    if sys.stdout is None:
        return _fail("standard output is closed")
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    notices = logging.getLogger("llamapy")
    notices.setLevel(logging.INFO)
    notices.handlers = [NoticeHandler()]
    try:
        options = parse(sys.argv[1:] if argv is None else argv)
        if argv is None:  # the process is ours alone. Imports make no garbage, so let the collector skip them
            gc.disable()
            import_module(f".{options.command}", __package__)
            gc.freeze()
            gc.enable()
        with Inputs():
            import_module(f".{options.command}", __package__).main(options)
        sys.stdout.flush()
        return 0
    except KeyboardInterrupt:
        if sys.stderr.isatty():
            print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        _discard_output()
        return 141
    except OSError as error:  # in writing the output: the library reports its own files as `Error`
        _discard_output()
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory; try a smaller model, --quantize or a shorter --context")
    except Error as error:
        return _fail(str(error))


def _fail(message: str) -> int:
    print("llamapy:", printable(message), file=sys.stderr)
    return 1


def _discard_output() -> None:
    """Or Python's last flush would fail too, and say so."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
