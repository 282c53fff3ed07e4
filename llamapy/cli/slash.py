"""The slash commands of a chat on a terminal."""

import os
import re
from argparse import ArgumentError, Namespace
from collections.abc import Callable
from typing import NamedTuple

from ..api import Session
from ..errors import Error
from ..progress import notice
from .arguments import Parser, sampling
from .common import read_text
from .dialogue import Dialogue
from .generation import chat_options


def _settings_parser() -> Parser:
    """`/set` takes what the flags take."""
    sampling(parser := Parser(add_help=False, exit_on_error=False))
    return parser


SETTINGS = vars(_settings_parser().parse_args([]))  # with their defaults
_SWITCH = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False}


class Command(NamedTuple):
    argument: str
    summary: str
    run: Callable[[Commands, str], None]


class Commands:
    def __init__(self, dialogue: Dialogue, label: str) -> None:
        self._dialogue, self._label = dialogue, label
        self._files: list[str] = []  # texts that go in front of the next message
        self._retries = 0

    def obey(self, line: str) -> None:
        """A line that starts with a path, such as /etc/hosts, is a message like any other."""
        if not (typed := re.fullmatch(r"(?s)(/[a-zA-Z?]+)(?:\s+(.*))?", line)):
            return self.send(line)
        name, argument = typed[1].lower(), (typed[2] or "").strip()
        if not (command := COMMANDS.get({"/quit": "/exit", "/bye": "/exit", "/?": "/help"}.get(name, name))):
            raise Error(f"there is no command {name:.40}; see /help, or start with a space to send it")
        if bool(argument) != bool(command.argument) and not command.argument.startswith("["):
            raise Error(f"write {name} {command.argument or 'alone'}")
        command.run(self, argument)

    def send(self, text: str) -> None:
        if text.strip():
            files, self._files, self._retries = self._files, [], 0
            self._dialogue.turn("\n\n".join([*files, text]), self._label)

    def help(self, _: str) -> None:
        for name, command in COMMANDS.items():
            notice(f"{f'{name} {command.argument}':22}{command.summary}")
        notice("Alt-Enter, or a backslash before Enter, starts a new line. Tab completes.")

    def clear(self, _: str) -> None:
        system = [message for message in self._dialogue.messages[:1] if message["role"] == "system"]
        self._leave_session()
        self._dialogue.resume(Session([], None), None)
        self._dialogue.messages, self._files = system, []
        notice("the conversation starts anew")

    def retry(self, _: str) -> None:
        dialogue, before = self._dialogue, self._dialogue.messages
        self._retries += 1
        text = dialogue.take_back()
        shortened = dialogue.messages
        try:
            dialogue.turn(text, self._label, reseed=self._retries)
        finally:
            if dialogue.messages is shortened:  # it was refused, so the earlier reply stands
                dialogue.messages = before

    def undo(self, _: str) -> None:
        text = self._dialogue.take_back()
        self._dialogue.save_messages()
        notice(f"took back the turn that began {text[:40]!r}")

    def system(self, text: str) -> None:
        self._dialogue.set_system(text)
        self._dialogue.save_messages()
        notice("the system prompt is set" if text else "there is no system prompt now")

    def set(self, argument: str) -> None:
        options = Namespace(**vars(self._dialogue.options))
        if not argument:
            changed = (name for name, default in SETTINGS.items() if getattr(options, name) != default)
            return notice(
                ", ".join(f"{x} {getattr(options, x)!r}" for x in changed) or "all have their defaults"
            )
        name, _, value = argument.partition(" ")
        name, value = name.lower().strip("-").replace("-", "_"), value.strip()
        if name not in SETTINGS or not value:
            raise Error(f"write /set OPTION VALUE, with one of {', '.join(SETTINGS)}")
        setattr(options, name, setting := _setting(name, value))
        # Only this one is made anew: another may have come from a pipe, which cannot be read again.
        keyword = "skip_special_tokens" if name == "special" else name
        others = {key: one for key, one in self._dialogue.sampling.items() if key != keyword}
        self._dialogue.configure(options, others | chat_options(Namespace(**SETTINGS | {name: setting})))
        notice(f"{name} is {value}")

    def file(self, name: str) -> None:
        text = read_text(_path(name))
        self._files.append(text)
        notice(f"{len(text):,} characters will go in front of your next message")

    def save(self, name: str) -> None:
        if not self._dialogue.messages:
            raise Error("there is nothing to save yet")
        self._dialogue.save(_path(name))
        notice(f"saved {len(self._dialogue.messages)} messages in {name}")

    def load(self, name: str) -> None:
        saved = self._dialogue.model.load_session(_path(name))
        if not saved.messages:
            raise Error(f"{name}: this session holds no conversation")
        self._leave_session()
        self._dialogue.resume(saved, name)

    def exit(self, _: str) -> None:
        raise EOFError

    def _leave_session(self) -> None:
        """Or the next turn would replace the conversation that it holds."""
        if (name := self._dialogue.session) is not None:
            self._dialogue.close()
            self._dialogue.session = None
            notice(f"{name} keeps the conversation so far, and gets no more; /save stores the next one")


def _setting(name: str, value: str) -> object:
    if value.lower() == "default":
        return SETTINGS[name]
    if name in ("think", "special"):
        if value.lower() not in _SWITCH:
            raise Error(f"{name} is on, off or default")
        return _SWITCH[value.lower()]
    try:
        return getattr(_settings_parser().parse_args([f"--{name.replace('_', '-')}={value}"]), name)
    except ArgumentError as error:
        raise Error(f"{name}: {error.message}") from None


def _path(typed: str) -> str:
    """No shell has seen it. Dropping a file on a terminal puts quotes around its name."""
    path = os.path.expanduser(typed.strip("'\""))
    return "./-" if path == "-" else path


COMMANDS = {
    "/help": Command("", "show this list", Commands.help),
    "/clear": Command("", "forget all but the system prompt", Commands.clear),
    "/retry": Command("", "answer the last message again", Commands.retry),
    "/undo": Command("", "take back the last message and its reply", Commands.undo),
    "/system": Command("[TEXT]", "replace the system prompt, or remove it", Commands.system),
    "/set": Command("[OPTION VALUE]", "such as temperature 0.2, think off, or seed default", Commands.set),
    "/file": Command("PATH", "put a text file in front of the next message", Commands.file),
    "/save": Command("FILE", "save the conversation as a session", Commands.save),
    "/load": Command("FILE", "go on with a saved conversation", Commands.load),
    "/exit": Command("", "end the chat", Commands.exit),
}
