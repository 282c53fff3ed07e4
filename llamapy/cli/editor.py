"""A chat on a terminal: editing a message, with completion for the slash commands."""

import sys
from collections.abc import Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from ..errors import Error
from ..progress import notice
from .dialogue import Dialogue
from .slash import COMMANDS, SETTINGS, Commands


def converse(dialogue: Dialogue, first: str) -> None:
    commands, editor = Commands(dialogue, "Assistant: " if sys.stdout.isatty() else ""), _editor()
    notice("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D ends the chat.")
    while True:
        try:
            if text := first:
                first = ""
                commands.send(text)
            else:
                commands.obey(editor.prompt())
        except Error as error:
            notice(f"llamapy: {error}")  # one bad message must not cost the conversation
        except KeyboardInterrupt:  # pressed once too often, perhaps
            notice("Ctrl-D ends the chat.")
        except EOFError:
            return


def _editor() -> PromptSession[str]:
    """Lines that are pasted together are one message."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add(
        "enter",
        filter=Condition(lambda: editor.default_buffer.text.endswith("\\")) & has_focus(DEFAULT_BUFFER),
    )
    def continue_line(event: KeyPressEvent) -> None:
        text = event.current_buffer.text[:-1] + "\n"
        event.current_buffer.document = Document(text)

    def label() -> StyleAndTextTuples:
        """In colour while it waits. Afterwards in bold, to mark the turns for one who scrolls back."""
        return [("bold", "User:"), ("", " ")] if editor.app.is_done else [("ansigreen", "User: ")]

    editor: PromptSession[str] = PromptSession(
        label,
        output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr),
        key_bindings=keys,
        completer=_SlashCompleter(),
        complete_while_typing=Condition(lambda: editor.default_buffer.text.startswith("/")),
        enable_suspend=True,
    )
    return editor


class _SlashCompleter(Completer):
    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        command, space, rest = document.text_before_cursor.partition(" ")
        if command.startswith("/") and not space:
            names = (name for name in COMMANDS if name.startswith(command))
            return [Completion(name, -len(command), display_meta=COMMANDS[name].summary) for name in names]
        if command == "/set":
            return [Completion(name, -len(rest)) for name in SETTINGS if name.startswith(rest)]
        if command in COMMANDS and COMMANDS[command].argument in ("FILE", "PATH"):
            return PathCompleter(expanduser=True).get_completions(Document(rest), event)
        return []
