"""`llamapy chat`: a conversation, typed or piped in, one message a line."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain

from ..api import Model
from ..chat import Message, without_oldest
from ..errors import Error
from ..progress import notice
from .common import LONGEST_TEXT_FILE, load_model, read_text
from .generation import Printer, check_ending, open_session, sampling_options, tokens_allowed, write


def main(options: Namespace) -> None:
    first = options.prompt if options.file is None else read_text(options.file)
    typed = bool(sys.stdin and sys.stdin.isatty())
    with load_model(options) as model:
        chat = Chat(model, options)
        try:
            for text in chain([first or ""], _lines(typed)):
                try:
                    if text.strip():
                        chat.turn(text, "Assistant: " if typed and sys.stdout.isatty() else "")
                except Error as error:
                    if not typed:
                        raise
                    notice(f"llamapy: {error}")  # one bad message must not cost the conversation
        finally:
            chat.save()
        chat.printer.report()


class Chat:
    def __init__(self, model: Model, options: Namespace) -> None:
        self._model, self._options, self._sampling = model, options, sampling_options(options)
        model.chat_template  # noqa: B018 - a model without one is refused before anyone types
        model.stream([0], **self._sampling).close()  # and so is a bad schema
        self.printer = Printer()
        self._reply: list[int] | None = None  # the tokens of this run's latest
        self._messages: list[Message] = open_session(model, options.session).messages or []
        if self._messages:
            notice(f"going on with the {len(self._messages)} messages in {options.session}")
        if options.system:
            turns = [message for message in self._messages if message["role"] != "system"]
            self._messages = [{"role": "system", "content": options.system}, *turns]

    def turn(self, text: str, label: str) -> None:
        model, options = self._model, self._options
        messages = [*self._messages, {"role": "user", "content": text}]
        limit = tokens_allowed(options, len(model.chat_tokens(messages)) if options.steps else 0)
        with closing(model.stream_chat(messages, limit, **self._sampling)) as stream:
            interrupted = False
            try:
                write(label)
                self.printer.show(stream)
            except KeyboardInterrupt:
                interrupted = True
        reply = {"role": "assistant", "content": stream.text}
        self._messages = [*without_oldest(messages, stream.dropped_messages), reply]
        self._reply = stream.tokens
        write("\n")
        if not interrupted:
            check_ending(options, stream, model.context)

    def save(self) -> None:
        if self._options.session is not None and self._reply is not None:
            tokens = self._model.chat_tokens(self._messages[:-1]) + self._reply
            self._model.save_session(self._options.session, tokens, self._messages)


def _lines(typed: bool) -> Iterator[str]:
    if sys.stdin is None:
        return
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
    if not typed:
        yield from (line.rstrip() for line in iter(lambda: sys.stdin.readline(LONGEST_TEXT_FILE), ""))
        return

    notice("Ctrl-C stops a reply, and Ctrl-D ends the chat.")
    if sys.stdout.isatty():
        with suppress(ImportError):  # Windows has no such module, and its console edits lines by itself
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are then one message
    while True:
        try:
            if not sys.stdout.isatty():
                print("User: ", end="", file=sys.stderr, flush=True)
            yield input("User: " if sys.stdout.isatty() else "")
        except EOFError:
            print(file=sys.stderr)
            return
        except KeyboardInterrupt:  # pressed once too often, perhaps
            notice("")
            notice("Ctrl-D ends the chat.")
