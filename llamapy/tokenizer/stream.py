"""Tokens to text, one at a time, without ever giving out half a character."""

import codecs
from collections.abc import Callable, Sequence

from .base import Tokenizer


class TextStream:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        special_text: Callable[[int], str] = lambda _: "",  # for the tokens that have none of their own
    ) -> None:
        self._tokenizer, self._special_text = tokenizer, special_text
        known = [token for token in prompt if token < tokenizer.vocab_size]  # a model may have unused ids
        self._drop_space = tokenizer.adds_space and not any(map(tokenizer.piece, known))
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.decode(b"".join(map(tokenizer.piece, known[-3:])))  # it may end inside a character

    def add(self, token: int) -> str:
        piece = self._tokenizer.piece(token) or self._special_text(token).encode()
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        return self._decoder.decode(piece)

    def flush(self) -> str:
        """What was held back, now that no token follows."""
        return self._decoder.decode(b"", final=True)
