"""A job's input: reading it a line at a time, and what a line may say."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import TextIOWrapper
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple, TextIO

from ..chat.options import CHAT_DEFAULTS
from ..errors import Error
from ..formats.diagnose import about
from ..sampling.options import DEFAULTS
from ..system.inputs import note_input
from ..system.nesting import TooDeep, parse_json

MAX_LINE_LENGTH = 16 << 20  # characters
FIELDS = {"id", "prompt", "messages", *CHAT_DEFAULTS}
CHAT_FIELDS = CHAT_DEFAULTS.keys() - DEFAULTS.keys()


class Row(NamedTuple):
    line: int
    text: str | None  # None if it is too long

    def fields(self) -> dict[str, Any]:
        """Without those that are null."""
        if self.text is None:
            raise Error(f"a line may have at most {MAX_LINE_LENGTH:,} characters")
        try:
            fields = parse_json(self.text.encode().decode())
        except UnicodeError:
            raise Error("the line must be UTF-8; save the file in that encoding") from None
        except json.JSONDecodeError as error:
            raise Error(f"not valid JSON at column {error.pos + 1}: {error.msg}") from None
        except TooDeep as error:
            raise Error(f"the JSON is {error}") from None
        except ValueError:
            raise Error("the JSON has a number that is too long") from None
        if not isinstance(fields, dict):
            raise Error("each line must be one JSON object")
        for name in fields.keys() & DEFAULTS.keys():  # data frames write 5 as 5.0 if its column has gaps
            if isinstance(fields[name], float) and fields[name].is_integer():
                fields[name] = int(fields[name])
        return {name: value for name, value in fields.items() if value is not None}


def check_fields(fields: dict[str, Any]) -> None:
    if unknown := fields.keys() - FIELDS:
        raise Error(f"the field {min(unknown)!r:.60} is unknown")
    if ("prompt" in fields) == ("messages" in fields):
        raise Error("a line must have either 'prompt' or 'messages'")
    if "prompt" in fields and (misplaced := fields.keys() & CHAT_FIELDS):
        raise Error(f"{min(misplaced)!r} goes with 'messages'")


@contextmanager
def open_input(name: str, folder: Path) -> Iterator[TextIO]:
    """A copy of a file, or of standard input for `-`: it is read more than once, and must stay the same."""
    note_input(0 if name == "-" else Path(name))
    with ExitStack() as stack:
        with about(folder):
            file = stack.enter_context(TemporaryFile(dir=folder))
        with about(Path(name)), open(0 if name == "-" else name, "rb", closefd=name != "-") as original:
            shutil.copyfileobj(original, file)
            file.seek(0)
            if b"\0" in file.read(4):
                raise Error("the text must be UTF-8, but has NUL bytes; save it in that encoding")
        # Bytes that are not UTF-8 spoil only their own line.
        yield TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")


def read_rows(file: TextIO) -> Iterator[Row]:
    """From the start, and without the blank lines."""
    file.seek(0)
    for line, text in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
        if len(text.removesuffix("\n")) > MAX_LINE_LENGTH:
            while text and not text.endswith("\n"):
                text = file.readline(MAX_LINE_LENGTH)
            yield Row(line, None)
        elif text.strip():
            yield Row(line, text.rstrip())
