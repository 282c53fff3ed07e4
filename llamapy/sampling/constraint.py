"""Holding a text to a grammar: llguidance says which tokens may come next."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from ..errors import Error
from ..system.isolation import Failed, call_isolated
from ..tokenizer import Tokenizer
from ..tokenizer.base import any_of

# (256, 8): for each byte of a mask, how high its eight tokens may score. A branch for each would be slower.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_BITS, np.inf, -np.inf).astype(np.float32)
_SIGNAL = re.compile(r"panic: .*? value: (?:KeyboardInterrupt\(|SystemExit\((\d+))")


class GrammarVocabulary:
    """A vocabulary as llguidance wants it, which takes a moment to make, and serves every grammar."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Iterable[int], tags: Collection[int] = ()) -> None:
        """`tags` are control tokens that count as the text that they spell. Others are never allowed."""
        import llguidance

        self._tokenizer, ends = tokenizer, sorted(stop_ids)
        if not ends:
            raise Error("a JSON schema, a grammar or a tool needs a model with an end-of-text token")
        self.eos_token_id, self.bos_token_id = ends[0], None
        self._tags = {tokenizer.spelling(token): token for token in tags}
        self._tag = any_of(self._tags)
        self.tokens = [tokenizer.piece(token) for token in range(tokenizer.vocab_size)]
        for spelling, token in self._tags.items():
            self.tokens[token] = spelling.encode()
        silent = {token for token, piece in enumerate(self.tokens) if not piece}
        self.special_token_ids = sorted({*ends, *silent, *tokenizer.control_tokens.values()} - set(tags))
        for token in self.special_token_ids:
            self.tokens[token] = b"\xff<%d>" % token  # its mark for a token that is not text
        self._vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=ends)

    def __call__(self, text: str) -> list[int]:
        """For text that a grammar dictates, such as a key: the tokens that the model is used to."""
        if not isinstance(text, str):
            raise TypeError("llguidance tries bytes first")
        parts = enumerate(self._tag.split(text))
        return [token for i, part in parts for token in ([self._tags[part]] if i % 2 else self._plain(part))]

    def _plain(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode_plain("\n" + text)  # the newline takes any added space
        while tokens and (spelled := b"".join(self.tokens[token] for token in tokens)) != text.encode():
            tokens = tokens[1:] if spelled.endswith(text.encode()) else []
        return tokens or self._tokenizer.byte_tokens(text.encode())

    def constraint(self, grammar: str, subject: str) -> Constraint:
        """`subject` is what the caller gave, for error messages."""
        from .matcher import new_matcher

        _check_cost(grammar, subject)
        return Constraint(new_matcher(self._vocabulary, grammar), subject)


@lru_cache(maxsize=32)
def _check_cost(grammar: str, subject: str) -> None:
    try:
        call_isolated("sampling.matcher", "try_compiling", grammar)
    except Failed as error:
        raise Error(f"the {subject} is too costly to compile: {error}; make it simpler") from None


class Constraint:
    def __init__(self, matcher: Any, subject: str) -> None:
        self._matcher, self._subject = matcher, subject
        self._check()

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def rule_out(self, scores: np.ndarray, is_greedy: bool) -> None:
        # Checking one token is far quicker than checking all, and greedy decoding needs only the best.
        if is_greedy and not self.forced_tokens() and self._matcher.validate_tokens([int(scores.argmax())]):
            return
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        np.minimum(scores, _CEILINGS.take(mask, axis=0).ravel()[: len(scores)], out=scores)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced_tokens(self) -> list[int]:
        """Those that come next whatever the model prefers, since the grammar leaves one way to go on."""
        return self._matcher.compute_ff_tokens()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause, *more = self._matcher.get_error().splitlines()
            # A signal that arrives while llguidance has called back into Python comes out as its error.
            if signal := _SIGNAL.match(cause):
                raise SystemExit(int(signal[1])) if signal[1] else KeyboardInterrupt
            cause += "".join(line.removeprefix("error:") for line in more if line.startswith("error:"))
            cause = cause.rpartition("failed to compile JSON schema: ")[2]  # after its place in our grammar
            raise Error(f"the {self._subject} cannot be followed: {cause:.300}")
