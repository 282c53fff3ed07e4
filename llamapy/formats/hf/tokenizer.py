"""The tokenizer of a Hugging Face folder, whose settings are spread over several files."""

import os
from pathlib import Path
from typing import Any

from ...errors import Error
from ...progress import notice
from ...tokenizer import Tokenizer, TokenType, TypedBPE, tokenizer_json
from ...tokenizer.wrappers import HuggingFaceTokenizer, SentencePieceTokenizer
from .. import tokenizer_files
from ..checkpoint import valid_id
from ..diagnose import about, check_settings, read_json


def read_tokenizer(folder: Path, given: Path | None = None, vocab_size: int = 0) -> Tokenizer:
    settings, model_settings = read_json(folder / "tokenizer_config.json"), read_json(folder / "config.json")
    if "added_tokens_decoder" not in settings:  # an older folder
        settings |= read_json(folder / "special_tokens_map.json")
    found = list(filter(os.path.lexists, [folder / "tokenizer.json", folder / "tokenizer.model"]))
    if not (given or found):
        raise Error("no tokenizer.json or tokenizer.model here; name a tokenizer with -z")
    if given:
        tokenizer = tokenizer_files.fitting_tokenizer([given], vocab_size)
    else:
        tokenizer = tokenizer_files.read_tokenizer(found[0], vocab_size)
    is_json = isinstance(tokenizer, HuggingFaceTokenizer)
    if isinstance(tokenizer, SentencePieceTokenizer):
        with about(folder / "tokenizer_config.json"):
            listed = read_json(folder / "added_tokens.json")
            tokenizer = _with_added_tokens(tokenizer, settings, listed, vocab_size)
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
    spelled = {name: x.get("content") if isinstance(x, dict) else x for name, x in given.items()}
    return {name: text for name, text in spelled.items() if isinstance(text, str | None)}


def _with_added_tokens(
    tokenizer: Tokenizer, settings: dict[str, Any], listed: dict[str, Any], rows: int
) -> Tokenizer:
    """A fine-tune's own tokens follow those of `tokenizer.model`."""
    with check_settings(settings):
        added = {int(token): {"content": spelling, "special": True} for spelling, token in listed.items()}
        decoder = dict(settings.get("added_tokens_decoder") or {})
        added |= {int(token): dict(entry) for token, entry in decoder.items()}
        new = [(i, str(added[i]["content"])) for i in sorted(added) if i >= tokenizer.vocab_size]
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
    vocabulary.types += [TokenType.CONTROL if added[i].get("special") else TokenType.ADDED for i, _ in new]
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
    spellings = {name: None if i is None else tokenizer.spelling(i) for name, i in special.items()}
    adds_bos = bool(tokenizer.prefix)
    if HuggingFaceTokenizer(data).adds_bos != adds_bos:
        library = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
        bos = {"id": "BOS", "ids": [tokenizer.bos_id], "tokens": [spellings["bos_token"]]}
        single, pair = ("BOS $A", "BOS $A BOS:1 $B:1") if adds_bos else ("$A", "$A $B:1")
        library.post_processor = tokenizers.processors.TemplateProcessing(single, pair, [bos] * adds_bos)
        data = library.to_str().encode()
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": adds_bos}
    named = tokenizer.named_tokens.items()
    settings |= spellings | {name: x for name, x in named if x is None or tokenizer.token_id(x) is not None}
    return {"tokenizer.json": data, "tokenizer_config.json": settings}
