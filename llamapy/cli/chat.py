"""`llamapy chat`: a conversation, typed or piped in, one message a line."""

import sys
from argparse import Namespace
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path

from ..api import Model
from ..chat.conversation import Message, count_dropped, without_oldest
from ..engine.stream import Stream
from ..errors import Error
from ..formats import session
from ..formats.diagnose import about
from ..progress import notice
from ..system.isolation import start_helper
from .common import exit_on_signals, load_model, read_text
from .generation import Printer, check_ending, open_session, sampling_options, tokens_allowed, write
from .typed import is_terminal, user_messages


def main(options: Namespace) -> None:
    first, typed = options.prompt if options.file is None else read_text(options.file), is_terminal()
    exit_on_signals()
    start_helper("chat.sandbox")  # for the template, while the model loads
    with ExitStack() as stack:
        if options.session is not None:
            with about(path := Path(options.session).expanduser()):
                stack.enter_context(session.lock(path))
        chat = Chat(stack.enter_context(load_model(options)), options)
        stack.callback(chat.save_with_cache)
        for text in chain([first or ""], user_messages()):
            try:
                if text.strip():
                    chat.turn(text, "Assistant: " if typed and sys.stdout.isatty() else "")
            except Error as error:
                if not typed:
                    raise
                notice(f"llamapy: {error}")  # one bad message must not cost the conversation
    chat.printer.report()


class Chat:
    def __init__(self, model: Model, options: Namespace) -> None:
        self._model, self._options, self._sampling = model, options, sampling_options(options)
        model.chat_template  # noqa: B018 - a model without one is refused before anyone types
        model.stream([0], **self._sampling).close()  # and so is a bad schema
        self.printer = Printer()
        self._reply: list[int] | None = None  # the tokens of this run's latest
        tokens, messages = open_session(model, options.session)
        self._messages: list[Message] = messages or []  # all of them, for the session
        self._dropped = 0  # how many of the oldest the model no longer sees
        if messages:
            notice(f"going on with the {len(messages)} messages in {options.session}")
            if tokens and len(messages) > 1:  # with the same cut as last time, the saved cache fits
                self._dropped = count_dropped(messages, tokens, self._prompt_if_it_fits)
        if options.system:
            turns = [message for message in self._messages if message["role"] != "system"]
            self._messages = [{"role": "system", "content": options.system}, *turns]

    def turn(self, text: str, label: str) -> None:
        model, options, message = self._model, self._options, {"role": "user", "content": text}
        visible = [*without_oldest(self._messages, self._dropped), message]
        limit = tokens_allowed(options, len(model.chat_tokens(visible)) if options.steps else 0)
        interrupted = False
        with closing(model.stream_chat(visible, limit, **self._sampling)) as stream:
            try:
                write(label)
                self.printer.show(stream)
            except KeyboardInterrupt:
                interrupted = True
            finally:
                if not isinstance(sys.exception(), Error):  # a reply that is cut off stays as far as it got
                    self._keep(message, stream)
        write("\n")
        if not interrupted:
            check_ending(options, stream, model.context)

    def _keep(self, message: Message, reply: Stream) -> None:
        self._messages += [message, {"role": "assistant", "content": reply.text}]
        self._dropped, self._reply = self._dropped + reply.dropped_messages, reply.tokens
        if self._options.session is not None:
            # With an empty sequence: keys and values may take gigabytes, and can be computed again.
            self._model.cache.save(0, self._options.session, self._messages)

    def save_with_cache(self) -> None:
        if self._options.session is not None and self._reply is not None:
            prompt = self._model.chat_tokens(without_oldest(self._messages[:-1], self._dropped))
            self._model.save_session(self._options.session, prompt + self._reply, self._messages)

    def _prompt_if_it_fits(self, messages: list[Message]) -> list[int] | None:
        try:
            return self._model.chat_tokens(messages, drop_turns=False)
        except Error:
            return None
