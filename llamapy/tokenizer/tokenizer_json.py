"""Between a `Vocabulary` and the pipeline that a `tokenizer.json` describes."""

import json
from typing import Any

from ..errors import Error
from ..progress import notice
from .splits import GPT_2, SPLITS
from .vocabulary import BYTE_SPELLINGS, SPECIAL, TokenType, Vocabulary

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_ADD_SPACE = {"type": "Prepend", "prepend": "▁"}


def serialize(vocabulary: Vocabulary, space_after_special: bool = True) -> bytes:
    ids = {spelling: token for token, spelling in enumerate(vocabulary.spellings)}
    if len(ids) < len(vocabulary.spellings):
        raise Error("the vocabulary has two tokens of the same spelling")
    content = _scored_pipeline(vocabulary) if vocabulary.split is None else _byte_level_pipeline(vocabulary)
    if vocabulary.adds_space and not space_after_special:
        only_first = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
        content |= {"normalizer": None, "pre_tokenizer": only_first}
    content["model"] |= {"type": "BPE", "vocab": ids}
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    content["added_tokens"] = [
        {"id": token, "content": spelling, "special": vocabulary.types[token] != TokenType.ADDED}
        | plain
        | {"rstrip": vocabulary.strips(spelling)}
        for spelling, token in vocabulary.ids(*SPECIAL).items()
    ]
    return json.dumps({"version": "1.0"} | content, ensure_ascii=False).encode()


def _byte_level_pipeline(vocabulary: Vocabulary) -> dict[str, Any]:
    split = SPLITS[str(vocabulary.split)]
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in split.patterns
    ]
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, _BYTE_LEVEL]},
        "decoder": _BYTE_LEVEL,
        "model": {"merges": vocabulary.merges, "ignore_merges": split.whole_words},
    }


def _scored_pipeline(vocabulary: Vocabulary) -> dict[str, Any]:
    """Every way to join two pieces into a third is a merge, which ranks as that third scores."""
    pieces, scores = vocabulary.ids(TokenType.NORMAL), vocabulary.scores or []
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: (-scores[pieces[piece]], -len(piece)))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    unmark = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    decoders = [unmark, {"type": "ByteFallback"}, {"type": "Fuse"}]
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    unknown = next(iter(vocabulary.ids(TokenType.UNKNOWN)), None)
    return {
        "normalizer": {
            "type": "Sequence",
            "normalizers": [_ADD_SPACE] * vocabulary.adds_space + [_MARK_SPACES],
        },
        "decoder": {"type": "Sequence", "decoders": decoders + [strip] * vocabulary.adds_space},
        "model": {"merges": merges, "byte_fallback": True, "unk_token": unknown, "fuse_unk": True},
    }


def describe(content: dict[str, Any], spellings: list[str], byte_level: bool) -> Vocabulary:
    """`content` is as the library writes it. Raises `Error` with what a `Vocabulary` would lose."""
    model = content["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise Error("a tokenizer that is not plain BPE")
    types = [int(TokenType.NORMAL if spelling else TokenType.UNUSED) for spelling in spellings]
    for added in content["added_tokens"]:
        types[added["id"]] = int(TokenType.CONTROL if added["special"] else TokenType.ADDED)
        if added["lstrip"] or added["rstrip"]:
            notice(f"llama.cpp keeps the spaces around {added['content']}, which the source drops")
    vocabulary = Vocabulary([spelling or f"[PAD{token}]" for token, spelling in enumerate(spellings)], types)
    normalizers, cutters = _steps(content["normalizer"]), _steps(content["pre_tokenizer"])
    if {"type": "NFC"} in normalizers:  # Qwen's. No GGUF file has it, and typed text is composed already
        notice("the tokenizer's Unicode normalisation (NFC) is left out, as llama.cpp leaves it out")
        normalizers.remove({"type": "NFC"})
    allowed = [] if byte_level else [_ADD_SPACE, _MARK_SPACES]
    if others := [step["type"] for step in normalizers if step not in allowed]:
        raise Error(f"the tokenizer's normaliser {others[0]}")

    if byte_level:
        split = tuple(pattern for step in cutters for pattern in _patterns(step)), model["ignore_merges"]
        names = [name for name, known in SPLITS.items() if known[:2] == split]
        # Models differ in whether they look this one's words up whole. Its merges make every word anyway.
        vocabulary.split = "gpt-4o" if split[0] == SPLITS["gpt-4o"].patterns else next(iter(names), None)
        if not vocabulary.split:
            raise Error("the tokenizer's way of splitting words, which llama.cpp has no name for")
        vocabulary.merges = [" ".join(merge) for merge in model["merges"]]
        if not vocabulary.merges:
            raise Error("a tokenizer without merges")
        return vocabulary

    if _MARK_SPACES in normalizers:  # Gemma's then splits at spaces, of which none is left
        cutters = [step for step in cutters if step.get("pattern") != {"String": " "}]
    if others := [step["type"] for step in cutters if step["type"] != "Metaspace"]:
        raise Error(f"the tokenizer's pre-tokenizer {others[0]}")
    vocabulary.scores = scores_from_merges(spellings, list(map("".join, model["merges"])))
    vocabulary.adds_space = _ADD_SPACE in normalizers or any(s["prepend_scheme"] != "never" for s in cutters)
    bytes_spelled = set(BYTE_SPELLINGS)
    for token, spelling in enumerate(spellings):
        if spelling in bytes_spelled or spelling == model["unk_token"]:
            types[token] = int(TokenType.BYTE if spelling in bytes_spelled else TokenType.UNKNOWN)
    return vocabulary


def scores_from_merges(spellings: list[str], merged: list[str]) -> list[float]:
    """`merged` is what each merge makes, in order. The earlier a piece is made, the better it scores."""
    ranks = {piece: rank for rank, piece in reversed(list(enumerate(merged)))}
    return [-float(ranks.get(spelling, len(merged))) for spelling in spellings]


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    stages = stage.get("normalizers") or stage.get("pretokenizers", [])
    return [step for inner in stages for step in _steps(inner)]


def _patterns(step: dict[str, Any]) -> list[str | None]:
    """What one step of a pre-tokenizer splits at. None is no pattern that we know."""
    match step:
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            # The same, if nothing is left between the matches, as with each pattern that splits alone.
            return [pattern if any(split.patterns == (pattern,) for split in SPLITS.values()) else None]
        case {"type": "Digits", "individual_digits": True}:
            return [r"\p{N}"]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT_2] if step["use_regex"] else []
    return [None]
