"""The tokens that a folder's settings add to those of its tokenizer file."""

from typing import Any

from ...errors import Error
from ...tokenizer import HuggingFaceTokenizer, Tokenizer, TokenType, TypedBPE
from ...tokenizer.base import MARKER
from ..diagnose import check_settings

type Entry = dict[str, Any]  # as in tokenizer.json: `content`, `special`, `lstrip` and so on


def with_added_tokens(
    tokenizer: Tokenizer, settings: dict[str, Any], listed: dict[str, Any], rows: int
) -> Tokenizer:
    """`listed` is `added_tokens.json`, and `rows` are those of the model's embedding, if they are known."""
    with check_settings(settings):
        added = dict(sorted(_entries(tokenizer, settings, listed).items()))
        new = {i: x for i, x in added.items() if i >= tokenizer.vocab_size}
        new = {i: x for i, x in new.items() if tokenizer.token_id(x["content"]) is None}
    unembedded = tuple(new.pop(token)["content"] for token in list(new) if 0 < rows <= token)
    if new and max(new) != tokenizer.vocab_size + len(new) - 1:
        raise Error(f"the added tokens do not follow on from the {tokenizer.vocab_size} of the tokenizer")

    extended: Tokenizer
    if isinstance(tokenizer, HuggingFaceTokenizer):
        known = [x for token, x in added.items() if tokenizer.token_id(x["content"]) == token]
        extended = tokenizer.with_tokens([*known, *new.values()])
    else:
        extended = _scored(tokenizer, list(new.values()), settings)
    extended.unembedded = tuple(dict.fromkeys(tokenizer.unembedded + unembedded))
    extended.bos_id, extended.eos_id = tokenizer.bos_id, tokenizer.eos_id
    extended.adds_bos = tokenizer.adds_bos
    return extended


def _entries(tokenizer: Tokenizer, settings: dict[str, Any], listed: dict[str, Any]) -> dict[int, Entry]:
    """By id. Older folders list the new tokens in one place, and the special ones in another."""
    decoder = settings.get("added_tokens_decoder") or {}
    entries = {int(token): x | {"content": str(x["content"])} for token, x in decoder.items()}
    more = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    more = more.values() if isinstance(more, dict) else more
    named = [value for key, value in settings.items() if key.endswith("_token")]
    spelled = (x.get("content") if isinstance(x, dict) else x for x in [*named, *more])
    special = [text for text in spelled if isinstance(text, str)]
    ids = {text: token for text in special if (token := tokenizer.token_id(text)) is not None} | listed
    older = {
        int(token): {"content": text, "special": text in special or bool(MARKER.fullmatch(text))}
        for text, token in ids.items()
    }
    return older | entries


def _scored(tokenizer: Tokenizer, new: list[Entry], settings: dict[str, Any]) -> Tokenizer:
    """A `tokenizer.model`, which its own library cannot change."""
    drops_space = tokenizer.adds_space and settings.get("add_prefix_space") is False
    if not (new or drops_space):
        return tokenizer
    try:
        vocabulary = tokenizer.vocabulary()
    except Error as error:
        raise Error(f"added tokens are not supported with {error}; name a tokenizer.json with -z") from None
    vocabulary.adds_space &= not drops_space
    vocabulary.spellings += [entry["content"] for entry in new]
    vocabulary.types += [TokenType.CONTROL if entry.get("special") else TokenType.ADDED for entry in new]
    vocabulary.scores = (vocabulary.scores or []) + [0.0] * len(new)
    legacy = settings.get("legacy") is not False  # transformers' word for a space after each special token
    return TypedBPE.of(vocabulary) if legacy else HuggingFaceTokenizer.of(vocabulary, False)
