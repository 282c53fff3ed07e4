"""The byte-level tokenizers that are saved without a `tokenizer.json`."""

from pathlib import Path

from ..errors import Error
from ..tokenizer import HuggingFaceTokenizer, TokenType, Vocabulary
from ..tokenizer.splits import SPLITS
from ..tokenizer.wrappers import byte_level_spelling
from .diagnose import check_settings, read_json, read_text

_REMEDY = "name a tokenizer.json with -z"


def read_vocab_and_merges(path: Path) -> HuggingFaceTokenizer:
    """`vocab.json`, and the `merges.txt` beside it. Only transformers' class says how words are split."""
    ids, lines = read_json(path), read_text(path.with_name("merges.txt"))
    if lines is None:
        raise Error(f"there is no merges.txt beside it; {_REMEDY}")
    if any(type(token) is not int for token in ids.values()) or set(ids.values()) != set(range(len(ids))):
        raise Error("its ids are not the whole numbers from 0 up")
    settings = read_json(path.with_name("tokenizer_config.json"))
    kind = str(settings.get("tokenizer_class") or read_json(path.with_name("config.json")).get("model_type"))
    is_qwen = kind.lower().startswith(("qwen2", "qwen3"))
    if not (is_qwen or kind.startswith("GPT2Tokenizer")):
        raise Error(
            f"the tokenizer_class {kind!r:.40} is neither GPT2Tokenizer nor Qwen2Tokenizer; {_REMEDY}"
        )
    if settings.get("add_prefix_space"):
        raise Error(f"add_prefix_space is not supported with this file; {_REMEDY}")

    spellings = sorted(ids, key=ids.__getitem__)
    types = [int(TokenType.CONTROL if x == "<|endoftext|>" else TokenType.NORMAL) for x in spellings]
    merges = [line for line in lines.split("\n") if line and not line.startswith("#version")]
    split = "qwen2" if is_qwen else "gpt-2"
    tokenizer = HuggingFaceTokenizer.of(Vocabulary(spellings, types, merges=merges, split=split))
    return tokenizer.with_nfc() if is_qwen else tokenizer


def read_tekken(path: Path) -> HuggingFaceTokenizer:
    """Mistral's `tekken.json`: special tokens, and then pieces of bytes in the order of their making."""
    from base64 import b64decode

    content = read_json(path)
    if "special_tokens" not in content:
        raise Error(f"this early tekken.json does not list its special tokens; {_REMEDY}")
    with check_settings(content):
        config = content["config"]
        if (config["pattern"],) != SPLITS["tekken"].patterns:
            raise Error(f"its pattern for splitting words is not the known one; {_REMEDY}")
        special = [str(x["token_str"]) for x in sorted(content["special_tokens"], key=lambda x: x["rank"])]
        count = min(config["default_num_special_tokens"], len(content["vocab"]))
        special += [f"<SPECIAL_{token}>" for token in range(len(special), count)]
        used = content["vocab"][: config["default_vocab_size"] - len(special)]
        ranks = {byte_level_spelling(b64decode(x["token_bytes"])): rank for rank, x in enumerate(used)}
    merges = []
    for piece in ranks:
        pairs = [(piece[:cut], piece[cut:]) for cut in range(1, len(piece))]
        ranked = sorted((ranks[a], f"{a} {b}") for a, b in pairs if a in ranks and b in ranks)
        merges += [merge for _, merge in ranked]
    types = [int(TokenType.CONTROL)] * len(special) + [int(TokenType.NORMAL)] * len(ranks)
    tokenizer = HuggingFaceTokenizer.of(Vocabulary([*special, *ranks], types, merges=merges, split="tekken"))
    tokenizer.bos_id, tokenizer.eos_id = map(tokenizer.token_id, ("<s>", "</s>"))
    tokenizer.adds_bos = True
    return tokenizer


READERS = {"vocab.json": read_vocab_and_merges, "tekken.json": read_tekken}
