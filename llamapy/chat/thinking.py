"""The block of thinking that a reply may start with, and the tags that mark it."""

import re
from typing import NamedTuple

from ..tokenizer import Tokenizer
from .scanner import Event, Markers, Reading, Scanner

SPACE = " \t\r\n"


class ThinkingTags(NamedTuple):
    opening: str
    closing: str
    gap: str = ""  # that the model leaves around the closing
    before_answer: str = ""  # which the model always writes
    framing: tuple[str, ...] = ()  # and others that are no part of the answer

    @property
    def all(self) -> tuple[str, ...]:
        return self.opening, self.closing, self.before_answer, *self.framing

    def in_vocabulary(self, tokenizer: Tokenizer) -> bool:
        first_tag = re.split(r"(?<=[>\]])", self.opening)[0]
        return tokenizer.token_id(first_tag) is not None

    def is_skipped(self, prompt: str) -> bool:
        return "".join(prompt[-200:].split()).endswith(self.opening + self.closing)

    def skipped_after(self, prompt: str) -> str:
        """The prompt with an empty block, after which the model answers at once."""
        if self.is_skipped(prompt):
            return prompt
        if prompt.rstrip().endswith(self.opening):
            prompt = prompt.rstrip().removesuffix(self.opening)
        return prompt + self.opening + self.gap + self.closing + self.gap


THINK = ThinkingTags("<think>", "</think>", gap="\n\n")
GRANITE = THINK._replace(framing=("<response>", "</response>"))
# gpt-oss writes its thinking and its answer as separate messages, each with a channel.
HARMONY = ThinkingTags(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    before_answer="<|channel|>final<|message|>",
    framing=("<|channel|>commentary<|message|>", "<|end|><|start|>assistant"),
)
KNOWN_TAGS = [
    THINK,
    ThinkingTags("[THINK]", "[/THINK]"),  # Mistral's
    ThinkingTags("<seed:think>", "</seed:think>"),
    ThinkingTags("<|channel>thought", "<channel|>"),  # Gemma 4's
    HARMONY,
]


def tags_of(template: str, tokenizer: Tokenizer) -> ThinkingTags:
    """Those that the template spells, or that the vocabulary has, or else the usual ones."""
    spelled = (tags for tags in KNOWN_TAGS if tags.opening in template)
    return next(spelled, None) or next((tags for tags in KNOWN_TAGS if tags.in_vocabulary(tokenizer)), THINK)


class Thinking(NamedTuple):
    """How one reply starts."""

    tags: ThinkingTags
    is_open: bool = False  # the prompt ends with the opening
    is_expected: bool = False  # the model is one that thinks, so a schema must leave room for that

    def read(self, source: Scanner) -> Reading[None]:
        """Without a block, this takes nothing."""
        space = yield from source.skip_all(SPACE)
        if not (self.is_open or (yield from source.skip(Markers([self.tags.opening])))):
            source.unread = space + source.unread
            return
        yield from source.skip_all(SPACE)
        closing = Markers([self.tags.closing])
        yield from source.until(closing, lambda x: Event("reasoning", x), trim=True)
        yield from source.skip_all("\r\n")
        while (yield from source.skip(closing)):  # some models write it twice
            yield from source.skip_all("\r\n")
