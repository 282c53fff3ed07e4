"""The `llamapy` command. Results go to standard output, and all else to standard error."""

import logging
import os
import sys
from importlib import import_module

from ..errors import Error
from .arguments import parse


class NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)  # looked up each time: a progress bar replaces it


def main(argv: list[str] | None = None) -> int:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    notices = logging.getLogger("llamapy")
    notices.setLevel(logging.INFO)
    notices.handlers = [NoticeHandler()]
    try:
        options = parse(sys.argv[1:] if argv is None else argv)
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
    # A message may quote a file, and what a file holds must not steer the terminal.
    print("llamapy:", "".join(c if c.isprintable() else ascii(c)[1:-1] for c in message), file=sys.stderr)
    return 1


def _discard_output() -> None:
    """Or Python's last flush would fail too, and say so."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
