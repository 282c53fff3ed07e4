"""A conversation at the command line: its messages, its settings and its session file."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from ..api import Model, Session
from ..chat.conversation import Message, count_dropped, without_oldest
from ..engine.stream import Stream
from ..errors import Error
from ..formats import session
from ..formats.diagnose import about
from ..progress import notice
from ..sampling.options import CONSTRAINTS, DEFAULTS
from .generation import check_ending, open_session, tokens_allowed
from .printing import Printer


@contextmanager
def session_lock(name: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        if name is not None:
            with about(path := Path(name).expanduser()):
                stack.enter_context(session.lock(path))
        yield


class Dialogue:
    def __init__(self, model: Model, options: Namespace, sampling: dict[str, Any]) -> None:
        """`sampling` is what `chat_options` has made of the options."""
        self.model, self.printer, self.session = model, Printer(), options.session
        model.starter.template  # noqa: B018 - a model without one is refused before anyone types
        self.configure(options, sampling)
        self.resume(open_session(model, self.session), self.session)
        if options.system:
            self.set_system(options.system)

    def configure(self, options: Namespace, sampling: dict[str, Any]) -> None:
        plain = {name: value for name, value in sampling.items() if name in DEFAULTS}
        self.model.stream([0], options.max_tokens, **plain).close()  # so that a bad schema shows now
        self.options, self.sampling = options, sampling

    def resume(self, saved: Session, name: str | None) -> None:
        tokens, messages = saved
        self.messages: list[Message] = messages or []  # all of them, for the session
        self._dropped = 0  # how many of the oldest the model no longer sees
        self._reply: list[int] | None = None  # the tokens of the last message, if this run made it
        if messages:
            notice(f"going on with the {len(messages)} messages in {name}")
            if tokens and len(messages) > 1:  # with the same cut as last time, the saved cache fits
                self._dropped = count_dropped(messages, tokens, self._prompt_if_it_fits)

    def set_system(self, text: str) -> None:
        turns = [message for message in self.messages if message["role"] != "system"]
        self.messages, self._reply = [{"role": "system", "content": text}] * bool(text) + turns, None

    def take_back(self) -> str:
        """Removes the last turn, and returns what the user had said in it."""
        start = max((i for i, message in enumerate(self.messages) if message["role"] == "user"), default=None)
        if start is None:
            raise Error("there is no turn yet")
        text, self.messages, self._reply = self.messages[start]["content"], self.messages[:start], None
        if not any(message["role"] == "user" for message in without_oldest(self.messages, self._dropped)):
            self._dropped = 0
        return text

    def turn(self, text: str, label: str = "", reseed: int = 0) -> bool:
        """Whether the reply came whole. After Ctrl-C it stays as far as it got."""
        options, message = self.options, {"role": "user", "content": text}
        visible, sampling = [*without_oldest(self.messages, self._dropped), message], dict(self.sampling)
        if "seed" in sampling:
            sampling["seed"] += reseed
        limit = tokens_allowed(options, len(self._prompt(visible)) if options.steps else 0)
        is_markdown = not (options.special or sampling.keys() & CONSTRAINTS)
        with closing(self.model.stream_chat(visible, limit, **sampling)) as stream:
            try:
                self.printer.show(stream, label, is_markdown, keep=lambda: self._keep(message, stream))
            except KeyboardInterrupt:
                return False
        check_ending(options, stream, self.model.context)
        return True

    def _keep(self, message: Message, reply: Stream) -> None:
        thought = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        self.messages = [*self.messages, message, {"role": "assistant", "content": reply.text, **thought}]
        self._dropped, self._reply = self._dropped + reply.dropped_messages, reply.tokens
        self.save_messages()

    def save_messages(self) -> None:
        if self.session is not None and self.messages:
            # With an empty sequence: keys and values may take gigabytes, and can be computed again.
            self.model.cache.save(0, self.session, self.messages)

    def save(self, name: str) -> None:
        """With the keys and values of the last turn."""
        if self._reply is None:
            return self.model.cache.save(0, name, self.messages)
        prompt = self._prompt(without_oldest(self.messages[:-1], self._dropped))
        self.model.save_session(name, prompt + self._reply, self.messages)

    def close(self) -> None:
        if self.session is not None and self._reply is not None:
            self.save(self.session)

    def _prompt(self, messages: list[Message], drop_turns: bool = True) -> list[int]:
        return self.model.chat_tokens(messages, drop_turns=drop_turns, think=self.options.think)

    def _prompt_if_it_fits(self, messages: list[Message]) -> list[int] | None:
        try:
            return self._prompt(messages, drop_turns=False)
        except Error:
            return None
