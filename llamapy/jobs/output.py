"""A job's output. Records are appended in order, so after a kill the whole lines tell how far it got."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from ..errors import Error
from ..formats.diagnose import about, read_json
from ..system.files import sole_writer, write_atomically
from ..system.inputs import check_not_input
from ..system.nesting import parse_json
from .rows import Row
from .worker import Record

_REMEDY = "name another output, or start again with --force"


class Output:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self.count = self.failures = 0
        self.first_error = ""

    def skip_done(self, rows: Iterator[Row]) -> None:
        """Take from `rows` those that have a record, and cut off a record that is only half there."""
        self._file.seek(0)
        for text in self._file:
            if not text.endswith(b"\n"):
                self._file.truncate(self._file.tell() - len(text))
                break
            try:
                record = parse_json(text)
                if record["line"] != next(rows).line:
                    raise ValueError
            except ValueError, TypeError, KeyError, StopIteration:
                raise Error(f"line {self.count + 1} has changed since the job wrote it; {_REMEDY}") from None
            self._note(record)

    def append(self, record: Record) -> None:
        with about(self._path):
            self._file.write(json.dumps(record).encode() + b"\n")
            self._file.flush()
        self._note(record)

    def _note(self, record: Record) -> None:
        self.count += 1
        self.failures += "error" in record
        self.first_error = self.first_error or record.get("error", "")


@contextmanager
def open_output(path: Path, job: dict[str, str], rows: Iterator[Row], force: bool) -> Iterator[Output]:
    """`job` says what the records depend on. It is kept beside them, and must match for a resume."""
    path = path.resolve()
    job_path = path.with_name(f".{path.name}.job")
    with ExitStack() as stack:
        with about(path):
            check_not_input(path)
            stack.enter_context(sole_writer(path, "another job"))
            if force or not (path.exists() and path.stat().st_size):
                write_atomically({path: []})  # first, so that old records are never beside a new description
                write_atomically({job_path: [json.dumps(job).encode()]})
            elif not (earlier := read_json(job_path)):
                raise Error(f"the file exists, and is not known as a job's output; {_REMEDY}")
            elif changed := [name for name in job if earlier.get(name) != job[name]]:
                raise Error(f"this is the output of a job with a different {changed[0]}; {_REMEDY}")
            file = stack.enter_context(path.open("a+b"))
            output = Output(path, file)
            output.skip_done(rows)
        yield output
        os.fsync(file.fileno())
