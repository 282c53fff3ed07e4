"""Markdown on a terminal, as it streams.

Nothing that has been printed is ever redrawn, so a long reply, scrolling and resizing do no harm. In
return, a word waits for its end, markup for its closing, code for the end of its line, and a table for
its last row.
"""

import re

from markdown_it import MarkdownIt
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..chat.scanner import Reading, Scanner

MAX_HELD = 200  # characters after which markup that has not closed counts as plain text

# Scripts without spaces must stream too, so a word also ends at a wide character, or after 40 others.
_WORD = re.compile(r"\A([^\S\n]*+)(\S{0,40}?[\u2e80-\U0010ffff]|\S{40}|\S*(?=\s))")
_LINE = re.compile(r"\A(.*)\n")
_UNCLOSED = re.compile(r"`|(?<!\w)\*+\S|~~|\[[^]]*$|\]\(")
_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "link": "underline"}
# Backslashes, entities and HTML stay as they are written, since a model may be quoting them.
_INLINE = MarkdownIt("zero").enable(["emphasis", "backticks", "strikethrough", "link"])


class Markdown:
    def __init__(self, column: int = 0) -> None:
        self._console, self._column = Console(highlight=False, soft_wrap=True), column
        self._scanner, self._in_line = Scanner(self._read), True

    def add(self, text: str) -> None:
        self._scanner.add(text)
        self._in_line = not text.endswith("\n") if text else self._in_line

    def close(self) -> None:
        self._scanner.add("\n" * self._in_line, last=True)

    def _read(self, source: Scanner) -> Reading[None]:
        while True:
            first = yield from source.find(_WORD)
            indent, word = first.groups()
            if fence := re.match(r"`{3,}(?!.*`)|~{3,}", word):
                language = word.removeprefix(fence[0]) + (yield from source.find(_LINE))[1]
                yield from self._code(source, fence[0], language.strip())
            elif word.startswith("|"):
                source.unread = word + source.unread
                yield from self._table(source)
            elif re.fullmatch(r"-{3,}|\*{3,}|_{3,}", word) and source.unread.startswith("\n"):
                self._print_line(Text("─" * min(self._console.width, 40), "dim"))
                source.take(1)
            elif found := _line_start(word):
                yield from source.skip_all(" ")
                self._end_line(only_if_begun=True)
                self._put(Text(indent + found[0]), 0)
                yield from self._prose(source, found[1], hanging=self._column)
            else:
                source.unread = first[0] + source.unread
                yield from self._prose(source, "", hanging=len(indent))

    def _prose(self, source: Scanner, style: str, hanging: int) -> Reading[None]:
        """The rest of a line."""
        held = ""
        while True:
            held += (yield from source.find(_WORD))[0]
            text, is_open = _styled(held, style)
            if (is_last := source.unread.startswith("\n")) or not is_open or len(held) > MAX_HELD:
                self._put(text, hanging)
                held = ""
            if is_last:
                source.take(1)
                return self._end_line()

    def _code(self, source: Scanner, fence: str, language: str) -> Reading[None]:
        """Lines are neither wrapped nor padded, so that they can be copied."""
        from rich.syntax import Syntax  # slow to import

        syntax, context = Syntax("", language.partition(" ")[0] or "text", theme="ansi_dark"), ""
        self._print_line(Text(f"─── {language}".strip(), "dim"))
        while not re.fullmatch(rf"\s*{fence}+\s*", line := (yield from source.find(_LINE))[1]):
            code = f"{context}{line}\n"
            self._print_line(syntax.highlight(code).split()[-1] if line.strip() else Text(line))
            context = code if code.count('"""') % 2 and len(code) < 4000 else ""  # inside a long string
        self._print_line(Text("───", "dim"))

    def _table(self, source: Scanner) -> Reading[None]:
        lines = []
        while source.unread.startswith("|"):
            lines.append((yield from source.find(_LINE))[1])
            space = yield from source.skip_all(" ")
        source.unread = space + source.unread
        if len(lines) < 2 or not re.fullmatch(r"[-:| ]+", lines[1]):
            for line in lines:
                self._print_line(Text(line))
            return
        cells = (re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|")) for line in lines)
        header, _, *rows = ([_styled(cell.strip(), "")[0] for cell in row] for row in cells)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for title in header:
            table.add_column(title, overflow="fold")
        for row in rows:
            table.add_row(*row)
        self._end_line(only_if_begun=True)
        self._console.print(table, soft_wrap=False)

    def _put(self, text: Text, hanging: int) -> None:
        """Breaks the line between words, at the width that the terminal has now."""
        width = self._console.width
        for word in text.divide(found.start() for found in re.finditer(r"(?<=\S)\s", text.plain)):
            if word.plain[:1].isspace() and hanging < self._column > width - cell_len(word.plain):
                self._end_line()
                word = Text(" " * hanging) + word[len(word) - len(word.plain.lstrip()) :]
            self._console.print(word, end="")
            self._column += cell_len(word.plain)
            self._column = self._column % width if self._column > width else self._column

    def _print_line(self, text: Text) -> None:
        self._end_line(only_if_begun=True)
        self._console.print(text)

    def _end_line(self, only_if_begun: bool = False) -> None:
        if self._column or not only_if_begun:
            self._console.print()
        self._column = 0


def _line_start(word: str) -> tuple[str, str] | None:
    """For a word that makes a line a heading, an item or a quotation: what to show for it, and the style."""
    if re.fullmatch("#{1,6}", word):
        return "", "bold underline" if len(word) < 3 else "bold"
    if re.fullmatch(r"\d{1,3}[.)]", word):
        return f"{word} ", ""
    return {"-": ("• ", ""), "*": ("• ", ""), ">": ("│ ", "italic")}.get(word)


def _styled(source: str, style: str) -> tuple[Text, bool]:
    """With whether it may have markup that is still to be closed."""
    text, styles, is_open, link = Text(style=style), list[str](), False, ""
    for token in _INLINE.parseInline(source)[0].children or ():
        kind, content = token.type.rpartition("_")[0], token.content
        if token.nesting > 0:
            # Code is often written bare, as in __init__ or 2*3*4.
            is_literal = "_" in token.markup or (kind == "em" and text.plain[-1:].isalnum())
            styles.append("" if is_literal else _STYLES[kind])
            content, link = token.markup * is_literal, str(token.attrs.get("href", link))
        elif token.nesting < 0:
            content = token.markup if not styles.pop() else f" ({link})" * (kind == "link")
        is_open |= token.type == "text" and bool(_UNCLOSED.search(content))
        text.append(content, " ".join([*filter(None, styles), *["cyan"] * (token.type == "code_inline")]))
    return text, is_open
