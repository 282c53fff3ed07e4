"""The tokenizer of a Hugging Face folder, whose settings are spread over several files."""

from pathlib import Path
from typing import Any

from ...errors import Error
from ...progress import notice
from ...tokenizer import Tokenizer, tokenizer_json
from ...tokenizer.wrappers import HuggingFaceTokenizer, SentencePieceTokenizer
from .. import bpe_files, tokenizer_files
from ..checkpoint import valid_id
from ..diagnose import about, read_json
from .added_tokens import with_added_tokens


def read_tokenizer(folder: Path, given: Path | None = None, vocab_size: int = 0) -> Tokenizer:
    settings, model_settings = read_json(folder / "tokenizer_config.json"), read_json(folder / "config.json")
    if "added_tokens_decoder" not in settings:  # an older folder
        settings |= read_json(folder / "special_tokens_map.json")
    if not (file := given or tokenizer_files.tokenizer_in(folder)):
        raise Error(f"{tokenizer_files.NO_TOKENIZER}; give -z with the base model's folder or hub id")
    if given:
        tokenizer = tokenizer_files.fitting_tokenizer([given], vocab_size)
    else:
        tokenizer = tokenizer_files.read_tokenizer(file, vocab_size)
    is_json = isinstance(tokenizer, HuggingFaceTokenizer) and file.name not in bpe_files.READERS
    if isinstance(tokenizer, SentencePieceTokenizer | HuggingFaceTokenizer):
        with about(folder / "tokenizer_config.json"):
            listed = read_json(folder / "added_tokens.json")
            tokenizer = with_added_tokens(tokenizer, settings, listed, vocab_size)
    named = _named_tokens(settings)

    def special(name: str, default: int | None) -> int | None:
        token = default if (spelling := named.get(name)) is None else tokenizer.token_id(spelling)
        return valid_id(model_settings.get(f"{name}_id") if token is None else token, tokenizer)

    tokenizer.eos_id = special("eos_token", tokenizer.eos_id)
    if not is_json:
        tokenizer.adds_bos = bool(
            settings.get("add_bos_token", tokenizer.adds_bos or file.name != "vocab.json")
        )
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
