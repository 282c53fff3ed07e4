"""The tokenizer of a Hugging Face folder, whose settings are spread over several files."""

import os
from pathlib import Path
from typing import Any

from ...errors import Error
from ...progress import notice
from ...tokenizer import (
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    TokenType,
    TypedBPE,
    tokenizer_json,
)
from .. import tokenizer_files
from ..checkpoint import valid_id
from ..diagnose import about, check_settings, read_json


def read_tokenizer(folder: Path, given: Path | None = None, vocab_size: int = 0) -> Tokenizer:
    settings, model_settings = read_json(folder / "tokenizer_config.json"), read_json(folder / "config.json")
    if "added_tokens_decoder" not in settings:  # an older folder
        settings |= read_json(folder / "special_tokens_map.json")
    found = [
        folder / name for name in ("tokenizer.json", "tokenizer.model") if os.path.lexists(folder / name)
    ]
    if not (given or found):
        raise Error("no tokenizer.json or tokenizer.model here; name a tokenizer with -z")
    tokenizer = (
        tokenizer_files.fitting_tokenizer([given], vocab_size)
        if given
        else tokenizer_files.read_tokenizer(found[0], vocab_size)
    )
    is_json = isinstance(tokenizer, HuggingFaceTokenizer)
    if isinstance(tokenizer, SentencePieceTokenizer):
        with about(folder / "tokenizer_config.json"):
            tokenizer = _with_added_tokens(
                tokenizer, settings, read_json(folder / "added_tokens.json"), vocab_size
            )
    named = _named_tokens(settings)

    def special(name: str, default: int | None) -> int | None:
        token = default if (spelling := named.get(name)) is None else tokenizer.token_id(spelling)
        return valid_id(model_settings.get(f"{name}_id") if token is None else token, tokenizer)

    tokenizer.eos_id = special("eos_token", tokenizer.eos_id)
    if not is_json:
        tokenizer.adds_bos = bool(settings.get("add_bos_token", True))
    if not (is_json and tokenizer.adds_bos):  # whose file names it
        tokenizer.bos_id = special("bos_token", tokenizer.bos_id)
    if bool(settings.get("add_bos_token", tokenizer.adds_bos)) != tokenizer.adds_bos:
        notice("tokenizer.json contradicts add_bos_token, and counts, as it does in transformers 5")
    if settings.get("add_eos_token"):
        notice("add_eos_token is not applied: a prompt is there to be continued")
    tokenizer.named_tokens = named
    return tokenizer


def _named_tokens(settings: dict[str, Any]) -> dict[str, str | None]:
    """Such as `pad_token`. A null says that there is none, whatever id `config.json` has."""
    extra = settings.get("extra_special_tokens")
    given = {key: value for key, value in settings.items() if key.endswith("_token")}
    given |= extra if isinstance(extra, dict) else {}
    spelled = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in given.items()
    }
    return {name: text for name, text in spelled.items() if isinstance(text, str | None)}


def _with_added_tokens(
    tokenizer: Tokenizer, settings: dict[str, Any], listed: dict[str, Any], rows: int
) -> Tokenizer:
    """A fine-tune's own tokens follow those of `tokenizer.model`."""
    with check_settings(settings):
        added = {int(token): {"content": spelling, "special": True} for spelling, token in listed.items()}
        added |= {
            int(token): dict(entry)
            for token, entry in dict(settings.get("added_tokens_decoder") or {}).items()
        }
        new = [
            (token, str(added[token]["content"])) for token in sorted(added) if token >= tokenizer.vocab_size
        ]
    tokenizer.unembedded = tuple(spelling for token, spelling in new if 0 < rows <= token)
    new = new[: len(new) - len(tokenizer.unembedded)]
    if not new:
        return tokenizer
    if new[-1][0] != tokenizer.vocab_size + len(new) - 1:
        raise Error(f"the added tokens do not follow on from the {tokenizer.vocab_size} of tokenizer.model")
    try:
        vocabulary = tokenizer.vocabulary()
    except Error as error:
        raise Error(f"added tokens are not supported with {error}; name a tokenizer.json with -z") from None
    vocabulary.spellings += [spelling for _, spelling in new]
    vocabulary.types += [
        TokenType.CONTROL if added[token].get("special") else TokenType.ADDED for token, _ in new
    ]
    vocabulary.scores = (vocabulary.scores or []) + [0.0] * len(new)
    legacy = settings.get("legacy") is not False  # transformers' word for a space after each special token
    extended = TypedBPE.of(vocabulary) if legacy else HuggingFaceTokenizer.of(vocabulary, False)
    extended.unembedded = tokenizer.unembedded
    extended.bos_id, extended.eos_id = tokenizer.bos_id, tokenizer.eos_id
    return extended


def tokenizer_contents(tokenizer: Tokenizer) -> dict[str, Any]:
    """The folder's tokenizer files, by name. Raises `Error` with what they would lose."""
    import tokenizers

    is_json = isinstance(tokenizer, HuggingFaceTokenizer)
    data = tokenizer.data if is_json else tokenizer_json.serialize(tokenizer.vocabulary())
    special = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    spellings = {
        name: None if token is None else tokenizer.spelling(token) for name, token in special.items()
    }
    adds_bos = bool(tokenizer.prefix)
    if HuggingFaceTokenizer(data).adds_bos != adds_bos:
        library = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
        bos = {"id": "BOS", "ids": [tokenizer.bos_id], "tokens": [spellings["bos_token"]]}
        library.post_processor = tokenizers.processors.TemplateProcessing(
            single="BOS $A" if adds_bos else "$A",
            pair="BOS $A BOS:1 $B:1" if adds_bos else "$A $B:1",
            special_tokens=[bos] * adds_bos,
        )
        data = library.to_str().encode()
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": adds_bos}
    settings |= spellings | {
        name: text
        for name, text in tokenizer.named_tokens.items()
        if text is None or tokenizer.token_id(text) is not None
    }
    return {"tokenizer.json": data, "tokenizer_config.json": settings}
