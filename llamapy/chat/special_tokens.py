"""Which special tokens show in a generated text."""

from collections.abc import Collection, Container
from functools import cached_property
from typing import Any

from ..tokenizer import Tokenizer
from .thinking import KNOWN_TAGS


class SpecialTokens:
    """Those that frame a text or a turn are left out. Any other is content, as a classifier's label is."""

    def __init__(self, tokenizer: Tokenizer, template: Any, stop_ids: Collection[int]) -> None:
        self._tokenizer, self._template, self._stop_ids = tokenizer, template, stop_ids

    def text(self, token: int, skip: bool = True, shown: Container[int] = ()) -> str:
        """For a token that has no text of its own."""
        return (
            self._content.get(token, "") if skip and token not in shown else self._tokenizer.spelling(token)
        )

    @cached_property
    def _content(self) -> dict[int, str]:
        tokenizer, template = self._tokenizer, str(self._template)
        ids = {tokenizer.bos_id, tokenizer.eos_id, *self._stop_ids}
        names = {"<unk>", *(tokenizer.named_tokens.get(f"{role}_token") for role in ("unk", "pad"))}
        thinking = "".join(x for tags in KNOWN_TAGS if tags.in_vocabulary(tokenizer) for x in tags.all)
        tags = set(tokenizer.control_pattern.findall(thinking))
        return {
            token: spelling
            for spelling, token in tokenizer.control_tokens.items()
            if spelling in tags or not (token in ids or spelling in names or spelling in template)
        }
