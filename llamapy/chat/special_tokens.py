"""Which special tokens show in a generated text, and which tags mark a model's thinking."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ..tokenizer import Tokenizer

THINKING_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<seed:think>": "</seed:think>"}
THINKING_TAGS |= {"<|channel>": "<channel|>"}  # Gemma 4's
# gpt-oss writes its thinking and its answer as two messages, which would run together without these.
CHANNEL_TAGS = {"<|channel|>", "<|message|>", "<|start|>", "<|end|>"}

_THOUGHT = re.compile(
    r"\A(<\|channel\|>analysis.*?<\|channel\|>final<\|message\|>|<\|channel>.*?<channel\|>)", re.S
)


def without_thinking(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """gpt-oss's and Gemma 4's templates leave out earlier thinking. They cannot find it themselves, because
    a control token in a message is made plain text before they run."""
    if message["role"] != "assistant" or not isinstance(content := message.get("content"), str):
        return message
    return {**message, "content": _THOUGHT.sub("", content)}


class Thinking(NamedTuple):
    """A reply may start with a block of it."""

    opening: str
    closing: str
    is_open: bool = False  # the prompt ends with the opening

    @classmethod
    def after(cls, prompt: Sequence[int], tokenizer: Tokenizer) -> Thinking:
        """The tags that the vocabulary has, or else the usual ones."""
        opening = next((tag for tag in THINKING_TAGS if tokenizer.token_id(tag) is not None), "<think>")
        end = b"".join(tokenizer.piece(token) or tokenizer.spelling(token).encode() for token in prompt[-32:])
        return cls(opening, THINKING_TAGS[opening], end.rstrip().endswith(opening.encode()))


class SpecialTokens:
    """Those that frame a text or a turn are left out. Any other is content, as a classifier's label is."""

    def __init__(self, tokenizer: Tokenizer, template: Any, stop_ids: Collection[int]) -> None:
        self._tokenizer, self._template, self._stop_ids = tokenizer, template, stop_ids

    def text(self, token: int, skip: bool = True) -> str:
        """For a token that has no text of its own."""
        return self._content.get(token, "") if skip else self._tokenizer.spelling(token)

    @cached_property
    def _content(self) -> dict[int, str]:
        tokenizer, template = self._tokenizer, str(self._template)
        ids = {tokenizer.bos_id, tokenizer.eos_id, *self._stop_ids}
        names = {"<unk>", *(tokenizer.named_tokens.get(f"{role}_token") for role in ("unk", "pad"))}
        tags = {*THINKING_TAGS, *THINKING_TAGS.values()}
        tags |= CHANNEL_TAGS if tokenizer.has_channels else set()
        return {
            token: spelling
            for spelling, token in tokenizer.control_tokens.items()
            if spelling in tags or not (token in ids or spelling in names or spelling in template)
        }
