"""Tokens to text, one at a time, without ever giving out something that must be taken back."""

import codecs
from collections.abc import Callable, Sequence

from .base import Tokenizer


class TextStream:
    """Holds back half a UTF-8 character, and text that may turn out to start a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stop: Sequence[str] = (),
        special_text: Callable[[int], str] = lambda _: "",  # for the tokens that have none of their own
    ) -> None:
        self._tokenizer, self._stop, self._special_text = tokenizer, stop, special_text
        self._held = ""
        self.stopped = False
        known = [token for token in prompt if token < tokenizer.vocab_size]  # a model may have unused ids
        self._drop_space = tokenizer.adds_space and not any(map(tokenizer.piece, known))
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.decode(b"".join(map(tokenizer.piece, known[-3:])))  # it may end inside a character

    def add(self, token: int) -> str:
        piece = self._tokenizer.piece(token) or self._special_text(token).encode()
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        text = self._held + self._decoder.decode(piece)
        if starts := [text.index(stop) for stop in self._stop if stop in text]:
            self.stopped = True
            return text[: min(starts)]
        safe = 0 if self._stop else len(text)
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stop):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back, now that no token follows."""
        return "" if self.stopped else self._held + self._decoder.decode(b"", final=True)
