"""Common phrases: after "One of the", a reply most often goes on with " most".

`phrases.json` has the likeliest next piece of text, and its chance in percent, after some thousands of
contexts. It holds text and not ids, so it serves any tokenizer. `benchmarks/phrases.py` makes it.
"""

import json
from functools import cache
from pathlib import Path

from ...tokenizer import Tokenizer
from ...tokenizer.wrappers import byte_level_spelling
from .draft import NO_GUESS, Guess, Record

TABLE = Path(__file__).with_suffix(".json")
MAX_CONTEXT = 3  # tokens


@cache
def _table() -> dict[str, tuple[str, int]]:
    return json.loads(TABLE.read_bytes())


class PhraseBook:
    """The table in one tokenizer's ids. Nothing that a request says changes what it guesses."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def guess(self, tokens: list[int]) -> Guess:
        """From the longest context that the table knows."""
        tokenizer, table, context, found = self._tokenizer, _table(), b"", None
        for token in tokens[: -MAX_CONTEXT - 1 : -1]:
            context = (tokenizer.piece(token) if token < tokenizer.vocab_size else b"") + context
            found = table.get(context.decode(errors="replace"), found)
        if not found or (token := self._token_of(found[0])) < 0:
            return NO_GUESS
        return Guess(found[1] / 100, token)

    def _token_of(self, text: str) -> int:
        """Or -1, if that text is not one token. Vocabularies have three ways to spell it."""
        piece = text.encode()
        for spelling in byte_level_spelling(piece), text.replace(" ", "▁"), f"<0x{piece.hex().upper()}>":
            token = self._tokenizer.token_id(spelling)
            if token is not None and self._tokenizer.piece(token) == piece:
                return token
        return -1


class PhraseLookup:
    """For one sequence. In another language, its record soon tells it to keep quiet."""

    def __init__(self, book: PhraseBook) -> None:
        self._book, self._record, self._known = book, Record(0.3, 0.3), 0

    def follow(self, tokens: list[int]) -> None:
        for end in range(self._known or len(tokens), len(tokens))[-4:]:  # a long run was copied, or forced
            self._record.add(self._book.guess(tokens[max(end - MAX_CONTEXT, 0) : end]), tokens[end])
        self._known = len(tokens)

    def guess(self, tokens: list[int], draft: list[int]) -> Guess:
        return self._record.corrected(self._book.guess(tokens[-MAX_CONTEXT:] + draft))
