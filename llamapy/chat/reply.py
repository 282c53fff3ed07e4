"""The form of a reply: thinking, then an answer or tool calls. The grammar and the reader go through the
same parts, so whatever the one allows, the other can take apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import Error
from ..sampling.grammar import ANY_TEXT, Grammar, either, literal
from .scanner import Markers, Reading, Scanner, as_text
from .thinking import SPACE, Thinking

if TYPE_CHECKING:  # most replies have no tools
    from .tools.offer import Offer
    from .tools.syntax import CallRules, CallSyntax


@dataclass
class ReplyForm:
    """With only `answer` and `stop`, it also serves a plain continuation."""

    answer: str | None  # the rule that the answer must follow
    stop: Sequence[str]  # these end the answer, but neither thinking nor a call
    thinking: Thinking | None = None
    tools: tuple[CallSyntax, Offer] | None = None

    def __post_init__(self) -> None:
        self._is_free = self.answer is None and not (self.tools and self.tools[1].required)
        self._before_answer = self.thinking.tags.before_answer if self.thinking else ""
        if self.thinking and not (self._is_free or self.thinking.is_expected):
            self.thinking = None
        self._triggers: list[str] = []
        if self.tools:
            syntax, offer = self.tools
            self._triggers = syntax.triggers(offer.callable) if self._is_free else [syntax.openings[0]]
        left_out = [self._before_answer, *(self.thinking.tags.framing if self.thinking else ())]
        # Made here, since `read` runs inside the engine's steps, where it would hold up other requests.
        self._markers = Markers([*self._triggers, *self.stop, *left_out] if self._is_free else self._triggers)

    @property
    def spelled(self) -> str:
        """The fixed parts. Control tokens among them must show in the text."""
        thinking = self.thinking.tags.all if self.thinking else [self._before_answer]
        return "".join([*thinking, self.tools[0].spelled if self.tools else ""])

    def read(self, source: Scanner) -> Reading[None]:
        if self.thinking:
            yield from self.thinking.read(source)
        if self._is_free:
            while True:
                found, space = yield from source.until(self._markers, as_text, trim=bool(self.tools))
                if found in self._triggers:  # white space before a call is the call's
                    break
                yield as_text(space)
                if found in self.stop:
                    return
        elif not (found := (yield from source.skip(self._markers))) and self.answer is not None:
            yield from source.skip(Markers([self._before_answer]))
            yield from source.until(Markers([]), as_text)

        if self.tools:
            syntax, offer = self.tools
            source.unread = found + source.unread
            yield from syntax.read(source, offer)

    def grammar(self) -> str | None:
        """None if the model may write what it likes."""
        if self.answer is None and not self.tools:
            return None
        grammar, calls = Grammar(), None
        if self.tools:
            from .tools.syntax import CallRules

            calls = CallRules(grammar, *self.tools)
        return grammar.text(
            self._free(grammar, calls) if self._is_free and calls else self._held(grammar, calls)
        )

    def _held(self, grammar: Grammar, calls: CallRules | None) -> str:
        """The thinking is free, and what follows it is not."""
        ways = [calls.at_once()] if calls else []
        if self.answer is not None and not (self.tools and self.tools[1].required):
            if self.tools and not self.tools[0].is_tagged:
                raise Error(
                    "this model's tool calls look like JSON answers; give either tools or a response format"
                )
            ways.append(f"{literal(self._before_answer)} {grammar.rule(self.answer)}")
        if not self.thinking:
            return either(ways)
        opening = "" if self.thinking.is_open else literal(self.thinking.tags.opening)
        thought = grammar.lazy(f"{ANY_TEXT} {literal(self.thinking.tags.closing)}")
        return f"({opening} {thought} /\\n{{1,2}}/?){'' if self.thinking.is_open else '?'} {either(ways)}"

    def _free(self, grammar: Grammar, calls: CallRules) -> str:
        """Free text may turn into calls. Thinking may not, and the reply cannot end inside it."""

        def reply(text: str) -> str:
            return grammar.rule(either([text, *calls.after(text)]))

        text = grammar.terminal(ANY_TEXT)
        if not (thinking := self.thinking):
            return reply(text)
        begun, ways = text, []
        if not thinking.is_open:
            begun = grammar.terminal(
                f"{either(map(literal, SPACE))}* {literal(thinking.tags.opening)} {text}"
            )
            ways.append(reply(grammar.terminal(f"{text} & ~{begun}")))
        return either([*ways, f"{grammar.lazy(f'{begun} {literal(thinking.tags.closing)}')} {reply(text)}"])
