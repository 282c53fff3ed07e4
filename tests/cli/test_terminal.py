"""Questions, slash commands and Markdown, on an emulated terminal."""

import io
import os
import random
import select
import struct
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stdout, suppress

import pyte
import pytest
from support import TEMPLATE, build_parrot, edit_json, llamapy_command, with_template

import llamapy
from llamapy.cli.markdown import Markdown

fcntl, pty, termios = map(pytest.importorskip, ["fcntl", "pty", "termios"])


class Terminal:
    """`llamapy` with a terminal of its own, so that Ctrl-C and resizing send real signals."""

    def __init__(self, arguments, cwd, **environment):
        self.descriptor, theirs = pty.openpty()
        self.screen, self.raw = pyte.Screen(80, 500), b""
        self.screen.write_process_input = self.type  # the editor asks where the cursor is
        self._stream = pyte.ByteStream(self.screen)
        self._set_width(80)
        inherited = {
            key: value for key, value in os.environ.items() if key not in ("COLUMNS", "LINES", "NO_COLOR")
        }
        start = "import os, sys; os.login_tty(0); from llamapy.cli import main; sys.exit(main(sys.argv[1:]))"
        self.child = subprocess.Popen(
            [sys.executable, "-c", start, *map(str, arguments)],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            cwd=cwd,
            env=inherited | {"TERM": "xterm", "LC_ALL": "C.UTF-8"} | environment,
        )
        os.close(theirs)

    def resize(self, columns):
        """Returns once the editor has drawn itself anew."""
        self._set_width(columns)
        self.enter("")

    def _set_width(self, columns):
        self.screen.resize(500, columns)
        fcntl.ioctl(self.descriptor, termios.TIOCSWINSZ, struct.pack("4H", 500, columns, 0, 0))

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).strip()

    def until(self, condition):
        deadline = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline, self.text
            if select.select([self.descriptor], [], [], 0.05)[0]:
                self.raw += (data := os.read(self.descriptor, 1 << 16))
                self._stream.feed(data)

    def enter(self, keys):
        """Returns once the editor asks again."""
        count = self.raw.count(b"\x1b[?2004h")  # it turns bracketed paste on each time
        self.type(keys)
        self.until(lambda: self.raw.count(b"\x1b[?2004h") > count and self.text.endswith("User:"))
        return self.text

    def complete(self, keys, offered, completed):
        """Completions come in the background, so Tab must wait for those of the last key."""

        def editor():
            return self.text.rpartition("User: ")[2].partition("\n")

        self.type(keys)
        self.until(lambda: editor()[0].endswith(keys) and offered in editor()[2])
        self.type("\t")
        self.until(lambda: editor()[0] == completed)

    def finish(self):
        with suppress(OSError):  # which is how its end shows
            self.until(lambda: False)
        return self.child.wait(60)


@contextmanager
def terminal(folder, *arguments, **environment):
    opened = Terminal(arguments, folder, **environment)
    try:
        yield opened
    finally:
        opened.child.kill()
        opened.child.wait()
        os.close(opened.descriptor)


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    script = ["<think>", "Hm\x1b]0;title\x07.", "</think>", "A **bold**", " word\x1b[2J\x9b2J\r&#27;."]
    return build_parrot(tmp_path_factory.mktemp("parrot"), script)


def test_a_question_s_answer_is_rendered_and_steers_nothing(parrot, tmp_path):
    with terminal(tmp_path, parrot, "Well?") as shown:
        assert shown.finish() == 0
    assert "Hm]0;title.\n\nA bold word[2J2J&#27;." in shown.text and not shown.screen.title
    row = shown.screen.buffer[shown.text.split("\n").index("A bold word[2J2J&#27;.")]
    assert (row[0].bold, row[2].bold) == (False, True) and b"\x1b[2mHm" in shown.raw
    assert (
        llamapy_command(parrot, "Well?", input=b"").stdout
        == "A **bold** word\x1b[2J\x9b2J\r&#27;.\n".encode()
    )


def test_a_raw_prompt_for_a_chat_model_gets_a_hint_on_a_terminal_alone(parrot, tiny, tmp_path):
    for model in parrot, tiny:
        with terminal(tmp_path, model, "-i", "a", "--max-tokens", 3) as shown:
            shown.finish()
        assert ('"a question"' in shown.text) == (model is parrot)
    assert b"question" not in llamapy_command(parrot, "-i", "a").stderr


def test_the_first_compile_shows_a_bar(tiny, tmp_path):
    with terminal(tmp_path, tiny, "--max-tokens", 1, LLAMAPY_CACHE=str(tmp_path)) as shown:
        shown.until(lambda: "compiling ━" in shown.text)
        shown.type("\x03")
        assert shown.finish() == 130


def test_a_long_prompt_shows_a_bar(tiny, tmp_path):
    folder = with_template(tmp_path, tiny, TEMPLATE)
    edit_json(folder / "config.json", max_position_embeddings=2**20)
    (tmp_path / "long").write_text("#" * 500_000)
    with terminal(tmp_path, folder, "Well?", "-f", "long") as shown:
        shown.until(lambda: "reading ━" in shown.text and "of 500,0" in shown.text)
        shown.type("\x03")
        assert shown.finish() == 130


def test_each_slash_command(tiny_chat, tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    model = llamapy.load(tiny_chat)

    def saved():
        chat.enter("/save s\r")
        return [message["content"] for message in model.load_session(tmp_path / "s").messages]

    with terminal(tmp_path, "chat", tiny_chat, "--max-tokens", 6, "-s", 1) as chat:
        chat.enter("")
        assert "/retry" in chat.enter("/help\r")
        for line, cause in ("/undo", "no turn"), ("/wrong", "no command"), ("/save", "write /save FILE"):
            assert cause in chat.enter(line + "\r").split("\n")[-2]
        for line in (
            "/set top_k x",
            "/set top_k -1",
            "/set other 1",
            "/set regex (",
            "/file absent",
            "/load notes.txt",
        ):
            assert chat.enter(line + "\r").split("User: /")[-1].split("\n")[1].startswith("llamapy: ")
        chat.enter("/system Be brief\r"), chat.enter("/set regex [a-z]{5}\r"), chat.enter("/etc/hosts is?\r")
        system, asked, first = saved()
        assert (system, asked, len(first)) == ("Be brief", "/etc/hosts is?", 5)
        chat.enter("/retry\r")
        assert saved()[:2] == [system, asked] and saved()[2:] != [first]

        chat.complete("/fi", "put a text file", "/file")
        chat.complete(" no", "notes.txt", "/file notes.txt")
        chat.enter("\r"), chat.enter("/set regex yes\r")
        chat.resize(30)
        chat.enter("a\x1b\rb\\\r\x1b[200~c\r/exit\x1b[201~\r")  # Alt-Enter, a backslash, and a paste
        chat.resize(80)
        whole = saved()
        assert whole[3:] == ["one\ntwo\n\na\nb\nc\n/exit", "yes"]
        chat.enter("half a line\x03"), chat.enter("/undo\r")
        chat.enter("/save earlier\r"), chat.enter("/clear\r"), chat.enter("new\r")
        assert saved() == [system, "new", "yes"]
        chat.enter("/load earlier\r")
        assert saved() == whole[:3]
        chat.type("/exit\r")
        assert chat.finish() == 0


def test_ctrl_c_stops_a_reply_and_clearing_leaves_the_session_file_alone(tiny, tmp_path):
    folder = with_template(tmp_path, tiny, TEMPLATE)
    edit_json(folder / "config.json", max_position_embeddings=2**20)
    with terminal(tmp_path, "chat", folder, "--session", "s", "--regex", "(ab ){99999}") as chat:
        chat.enter("")
        chat.type("Go\r")
        chat.until(lambda: "ab ab" in chat.text)
        chat.enter("\x03"), chat.enter("/clear\r"), chat.enter("/set regex no\r"), chat.enter("Other\r")
        chat.type("\x04")
        assert chat.finish() == 0
    asked, reply = llamapy.load(folder).load_session(tmp_path / "s").messages
    assert asked["content"] == "Go" and reply["content"].startswith("ab ab")


MARKDOWN = """# A title
Some **strong words** and `some code`, in a line that is too long; __init__ gives 2*3*4 and a[0].

- an item that is long enough to wrap around once
  1. [a link](http://a.b) 日本語
> said

```python
def f(*a):  # **not** bold, and never wrapped by us
    return 1
```
| a | b |
|---|---|
| *x* | yy |
---
an **unclosed"""
RENDERED = """A title
Some strong words and some code, in a
line that is too long; __init__ gives
2*3*4 and a[0].

• an item that is long enough to wrap
  around once
  1. a link (http://a.b) 日本語
│ said

─── python
def f(*a):  # **not** bold, and never wrapped by us
    return 1
───
 a   b
────────
 x   yy
────────────────────────────────────────
an **unclosed
"""


def rendered(pieces):
    with redirect_stdout(out := io.StringIO()):
        markdown = Markdown()
        for piece in pieces:
            markdown.add(piece)
        markdown.close()
    return "\n".join(line.rstrip() for line in out.getvalue().split("\n"))


def test_markdown_comes_out_the_same_however_it_is_cut(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    assert rendered([MARKDOWN]) == rendered(MARKDOWN) == RENDERED


@pytest.mark.parametrize("seed", range(100))
def test_markdown_loses_no_word(seed):
    rng = random.Random(seed)
    marks = [*"\n\n\n   *_`|#>-[]()~\t", "```", "**", "1. ", "|-|\n", "](", "日"]
    parts = [rng.choice(marks) if rng.random() < 0.7 else f"w{number}w" for number in range(40)]
    text = rendered(parts)
    assert [word for word in parts if word[0] == "w" and word not in text] == []


def test_setting_one_option_keeps_the_others_without_reading_their_files(tiny_chat, tmp_path):
    (tmp_path / "g").write_text('start: "yes"')
    with terminal(tmp_path, "chat", tiny_chat, "--grammar", "g") as chat:
        chat.enter("")
        (tmp_path / "g").unlink()
        assert "either a regex or a grammar" in chat.enter("/set regex no\r")
        chat.enter("/set temperature 0\r")
        assert "temperature is 0\nUser: a\nAssistant: yes" in chat.enter("a\r")
        chat.enter("/set grammar default\r"), chat.enter("/set regex no\r")
        assert "User: b\nAssistant: no" in chat.enter("b\r")
