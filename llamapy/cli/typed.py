"""The user's messages in a chat: lines from a pipe, or from an editor on the terminal."""

import sys
from collections.abc import Iterator

from ..progress import notice
from .common import MAX_FILE_LENGTH


def is_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def user_messages() -> Iterator[str]:
    if sys.stdin is None:
        return
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
    if is_terminal():
        yield from _edited_lines()
    else:
        yield from (line.rstrip() for line in iter(lambda: sys.stdin.readline(MAX_FILE_LENGTH), ""))


def _edited_lines() -> Iterator[str]:
    """Lines that are pasted together are one message."""
    from prompt_toolkit import PromptSession  # slow to import
    from prompt_toolkit.formatted_text import StyleAndTextTuples
    from prompt_toolkit.output import create_output

    def label() -> StyleAndTextTuples:
        """In colour while it waits. Afterwards in bold, to mark the turns for one who scrolls back."""
        return [("bold", "User:"), ("", " ")] if editor.app.is_done else [("ansigreen", "User: ")]

    output = create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)
    editor: PromptSession[str] = PromptSession(label, output=output, enable_suspend=True)
    notice("Ctrl-C stops a reply, and Ctrl-D ends the chat.")
    while True:
        try:
            yield editor.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:  # pressed once too often, perhaps
            notice("Ctrl-D ends the chat.")
