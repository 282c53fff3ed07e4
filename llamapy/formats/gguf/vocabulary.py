"""Between a tokenizer and GGUF's `tokenizer.ggml.` keys."""

import json
from contextlib import suppress
from typing import Any

from ...errors import Error
from ...progress import notice
from ...system.nesting import parse_json
from ...tokenizer import HuggingFaceTokenizer, Tokenizer, TokenType, TypedBPE, Vocabulary
from ...tokenizer.splits import SPLITS
from ...tokenizer.tokenizer_json import scores_from_merges
from ...tokenizer.vocabulary import SPECIAL
from ..checkpoint import valid_id, valid_ids

PREFIX = "tokenizer.ggml."
_STOP_IDS = "llamapy.stop_ids"  # GGUF's own keys have room for three
_WHOLE = "tokenizer.huggingface.json"  # the source's own file, where the other keys would give other ids
_NAMED = "llamapy.named_tokens"
_STRIPS = "llamapy.strips_after_special"  # llama.cpp knows that of Phi-3 by its name
# GGUF really spells "seperator" so.
_ROLES = {"unk_token": "unknown", "pad_token": "padding", "sep_token": "seperator", "mask_token": "mask"}
_REMEDY = "name the model's own tokenizer file with -z"


def read_tokenizer(keys: dict[str, Any]) -> Tokenizer:
    vocabulary = _vocabulary({key.removeprefix(PREFIX): value for key, value in keys.items()})
    tokenizer = _tokenizer_of(vocabulary)
    if isinstance(whole := keys.get(_WHOLE), str):
        exact = HuggingFaceTokenizer(whole.encode())
        if exact.vocab_size == tokenizer.vocab_size:  # or someone has edited the other keys since
            exact.bos_id, exact.eos_id = tokenizer.bos_id, tokenizer.eos_id
            exact.adds_bos = tokenizer.adds_bos
            tokenizer = exact
    return with_special_tokens(tokenizer, keys)


def _tokenizer_of(vocabulary: Vocabulary) -> Tokenizer:
    tokenizer: Tokenizer
    if vocabulary.split:
        tokenizer = HuggingFaceTokenizer.of(vocabulary)
        tokenizer.adds_bos = SPLITS[vocabulary.split].adds_bos
    else:
        tokenizer = TypedBPE.of(vocabulary)
        tokenizer.bos_id, tokenizer.eos_id = valid_id(1, tokenizer), valid_id(2, tokenizer)
    return tokenizer


def _vocabulary(keys: dict[str, Any]) -> Vocabulary:
    def array(name: str, element: type, length: int | None = None) -> list[Any]:
        items = keys.get(name)
        if not (type(items) is list and items and type(items[0]) is element and length in (None, len(items))):
            raise Error(f"the tokenizer's {PREFIX}{name} is missing or damaged; {_REMEDY}")
        return items

    if keys.get("model") not in ("llama", "gpt2", "gemma4"):
        raise Error(f"the tokenizer kind {keys.get('model')!r:.40} is not supported; {_REMEDY}")
    spellings = array("tokens", str)
    count = len(spellings)
    types = array("token_type", int, count) if "token_type" in keys else [int(TokenType.NORMAL)] * count
    used = count
    while used > 1 and types[used - 1] == TokenType.UNUSED:  # these only fill the embedding's spare rows
        used -= 1
    vocabulary = Vocabulary(spellings[:used], types[:used])

    if keys["model"] == "gpt2":
        vocabulary.merges, vocabulary.split = array("merges", str), str(keys.get("pre"))
        if vocabulary.split not in SPLITS:
            raise Error(f"{PREFIX}pre is {keys.get('pre')!r:.40}, no known way to split words; {_REMEDY}")
        return vocabulary
    by_merges = keys["model"] == "gemma4"  # whose scores mean nothing
    vocabulary.scores = scores = [0.0] * used if by_merges else array("scores", float, count)[:used]
    architecture = str(keys.get("general.architecture"))
    vocabulary.adds_space = bool(keys.get("add_space_prefix", not architecture.startswith("gemma")))
    vocabulary.strips_after_special = bool(keys.get(_STRIPS, architecture == "phi3")) or None
    if by_merges and (eos := vocabulary.ids(TokenType.NORMAL).get("<eos>")):  # some files take it for text
        vocabulary.types[eos] = int(TokenType.CONTROL)
    merged = [scores[token] for piece, token in vocabulary.ids(TokenType.NORMAL).items() if len(piece) > 1]
    if len(set(merged)) == 1 < len(merged):
        if "merges" not in keys:
            raise Error(f"the tokenizer's scores are all equal, so its merge order is lost; {_REMEDY}")
        pieces = [merge.replace(" ", "") for merge in array("merges", str)]
        vocabulary.scores = scores_from_merges(vocabulary.spellings, pieces)
    return vocabulary


def with_special_tokens(tokenizer: Tokenizer, keys: dict[str, Any]) -> Tokenizer:
    tokenizer.bos_id = valid_id(keys.get(PREFIX + "bos_token_id", tokenizer.bos_id), tokenizer)
    tokenizer.eos_id = valid_id(keys.get(PREFIX + "eos_token_id", tokenizer.eos_id), tokenizer)
    tokenizer.adds_bos = bool(keys.get(PREFIX + "add_bos_token", tokenizer.adds_bos))
    tokenizer.adds_bos |= keys.get(PREFIX + "model") == "gemma4"  # as in llama.cpp: early files have it wrong
    with suppress(KeyError, TypeError, ValueError, AttributeError):  # the key is ours, and optional
        tokenizer.named_tokens = {name: text and str(text) for name, text in parse_json(keys[_NAMED]).items()}
    for name, role in _ROLES.items():
        if (token := valid_id(keys.get(f"{PREFIX}{role}_token_id"), tokenizer)) is not None:
            tokenizer.named_tokens.setdefault(name, tokenizer.spelling(token))
    if keys.get(PREFIX + "add_eos_token"):
        notice("add_eos_token is not applied: a prompt is there to be continued")
    return tokenizer


def read_stop_ids(tokenizer: Tokenizer, keys: dict[str, Any]) -> list[int]:
    if isinstance(keys.get(_STOP_IDS), list):
        return valid_ids(keys[_STOP_IDS], tokenizer)
    ends = [keys.get(f"{PREFIX}{name}_token_id") for name in ("eot", "eom")]
    ends += [tokenizer.token_id("<|tool_response>")]  # Gemma 4 waits for a tool there
    return valid_ids([tokenizer.eos_id, *ends, *tokenizer.end_ids()], tokenizer)


def tokenizer_keys(tokenizer: Tokenizer, stop_ids: list[int], vocab_size: int, chats: bool) -> dict[str, Any]:
    """Raises `Error` with what the file would lose. Keys without a value are not written."""
    vocabulary, spare = tokenizer.vocabulary(), range(tokenizer.vocab_size, vocab_size)
    ends = [token for token in stop_ids if token != tokenizer.eos_id] + [None, None]
    keys = {
        "model": "gpt2" if vocabulary.split else "llama",
        "pre": vocabulary.split or "default",
        "tokens": vocabulary.spellings + [f"[PAD{token}]" for token in spare],
        "token_type": vocabulary.types + [int(TokenType.UNUSED)] * len(spare),
        "scores": vocabulary.scores and vocabulary.scores + [-1e9] * len(spare),
        "merges": vocabulary.merges,
        "unknown_token_id": next(iter(vocabulary.ids(TokenType.UNKNOWN).values()), None),
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": tokenizer.eos_id,
        "eot_token_id": ends[0],
        "eom_token_id": ends[1],
        "add_bos_token": bool(tokenizer.prefix),
        "add_space_prefix": vocabulary.adds_space,
    }
    own: dict[str, Any] = {_STOP_IDS: stop_ids, _NAMED: json.dumps(tokenizer.named_tokens)}
    own[_STRIPS] = None if vocabulary.split else bool(vocabulary.strips_after_special)
    if isinstance(tokenizer, HuggingFaceTokenizer) and (special := list(vocabulary.ids(*SPECIAL))):
        probe = "".join(f" a{text}a {text} a{text}{text}\n" for text in special)
        if _tokenizer_of(vocabulary).encode(probe) != tokenizer.encode(probe):
            own[_WHOLE] = tokenizer.data.decode("utf-8-sig")
            # llama.cpp adds the space after every special token, or nowhere. A chat starts with such a token.
            after_special = b"".join(map(tokenizer.piece, tokenizer.encode(special[-1] + "a")))
            if chats and not after_special.endswith(b" a"):
                keys["add_space_prefix"] = False
    return {PREFIX + key: value for key, value in keys.items()} | own
