"""Holding a reply to a JSON schema or a grammar: llguidance says which tokens may come next."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from operator import length_hint
from typing import Any

import numpy as np

from ..errors import Error
from ..system.isolation import Failed, call_isolated
from ..system.nesting import check_nesting, levels
from ..tokenizer import Tokenizer

# On one line, as `json.dumps` writes: given a choice of white space, a small model may write nothing else.
_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_STRICT: Any = {"lenient": False, "coerce_one_of": False}

# llguidance follows references and properties by recursion, and a full stack ends the process.
MAX_DEPTH = 1500  # levels
PROPERTIES_PER_LEVEL = 10


def json_rule(schema: Mapping[str, Any]) -> str:
    """A schema, as a part of a grammar in llguidance's dialect of Lark."""
    from .schema_rewriting import rewritten  # slow to import

    try:
        check_nesting(schema)
        settings = _STYLE | schema.get("x-guidance", {}) | _STRICT
        plain = json.loads(json.dumps(dict(schema), allow_nan=False))
        rule = "%json " + json.dumps(rewritten(plain) | {"x-guidance": settings})
    except (TypeError, ValueError) as error:
        raise Error(f"the JSON schema is not valid JSON ({error})") from None
    if _deepest_recursion(plain) > MAX_DEPTH:
        raise Error("the JSON schema has too many references or properties; make it smaller")
    return rule


def _deepest_recursion(schema: Mapping[str, Any]) -> float:
    """An upper bound. The worst chain of references visits each target once, from its deepest referrer."""
    deepest: dict[tuple[str, int], int] = {}
    properties, rebased = 0, False
    for depth, level in enumerate(levels(schema), 1):
        objects = [value for value in level if isinstance(value, Mapping)]
        # Below a part with an id of its own, references that read the same may have different targets.
        rebased |= depth > 1 and any(isinstance(one.get("$id", one.get("id")), str) for one in objects)
        referring = [one for one in objects if isinstance(one.get("$ref"), str)]
        deepest |= {(one["$ref"], id(one) if rebased else 0): depth for one in referring}
        properties += sum(max(length_hint(x.get(key)) for key in ("properties", "required")) for x in objects)
    return sum(deepest.values()) + properties / PROPERTIES_PER_LEVEL


class Schemas:
    """A vocabulary as llguidance wants it, which takes a moment to make, and serves every schema."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Iterable[int]) -> None:
        import llguidance

        self._tokenizer, ends = tokenizer, sorted(stop_ids)
        if not ends:
            raise Error("a JSON schema needs a model with an end-of-text token")
        self.eos_token_id, self.bos_token_id = ends[0], None
        self.tokens = [tokenizer.piece(token) for token in range(tokenizer.vocab_size)]
        silent = {token for token, piece in enumerate(self.tokens) if not piece}
        self.special_token_ids = sorted({*ends, *silent, *tokenizer.control_tokens.values()})
        for token in self.special_token_ids:
            self.tokens[token] = b"\xff<%d>" % token  # its mark for a token that is not text
        self._vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=ends)

    def __call__(self, text: str) -> list[int]:
        """For text that a schema dictates, such as a key: the tokens that the model is used to."""
        if not isinstance(text, str):
            raise TypeError("llguidance tries bytes first")
        tokens = self._tokenizer.encode_plain("\n" + text)  # the newline takes any added space
        while tokens and (spelled := b"".join(self.tokens[token] for token in tokens)) != text.encode():
            tokens = tokens[1:] if spelled.endswith(text.encode()) else []
        return tokens or self._tokenizer.byte_tokens(text.encode())

    def constraint(self, grammar: str) -> Constraint:
        from .matcher import new_matcher

        _check_cost(grammar)
        return Constraint(new_matcher(self._vocabulary, grammar))


@lru_cache(maxsize=32)
def _check_cost(grammar: str) -> None:
    try:
        call_isolated("sampling.matcher", "try_compiling", grammar)
    except Failed as error:
        raise Error(f"the JSON schema is too costly to compile: {error}; make it simpler") from None


class Constraint:
    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self._check()

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def rule_out(self, scores: np.ndarray) -> None:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        np.putmask(scores, np.unpackbits(~mask, count=len(scores), bitorder="little").view(bool), -np.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause, *more = self._matcher.get_error().splitlines()
            cause += "".join(line.removeprefix("error:") for line in more if line.startswith("error:"))
            cause = cause.rpartition("failed to compile JSON schema: ")[2]  # after its place in our grammar
            raise Error(f"the JSON schema cannot be followed: {cause:.300}")
