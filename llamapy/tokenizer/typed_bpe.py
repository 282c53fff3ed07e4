"""Scored BPE for a vocabulary that says which of its tokens are special, as GGUF's do."""

import json
from collections.abc import Iterable

from ..errors import Error
from ..system.nesting import parse_json
from .base import Tokenizer, any_of, spelled_bytes
from .scored_bpe import ScoredBPE
from .vocabulary import SPECIAL, TokenType, Vocabulary


class TypedBPE(Tokenizer):
    """Special tokens are found first. Each text between them is encoded on its own, as llama.cpp does."""

    kind = "vocabulary.json"

    def __init__(self, data: bytes) -> None:
        stored = parse_json(data)
        lists = stored["spellings"], stored["types"], stored["scores"]
        self._vocabulary = vocabulary = Vocabulary(*lists, adds_space=bool(stored["adds_space"]))
        vocabulary.strips_after_special = bool(stored.get("strips_after_special")) or None
        pieces, scores = [spelling.replace("▁", " ") for spelling in vocabulary.spellings], vocabulary.scores
        if not (scores and all(type(score) is float and abs(score) <= 3.4028235e38 for score in scores)):
            raise Error("the tokenizer's scores are damaged")
        if not all(type(kind) is int and 0 <= kind <= TokenType.BYTE for kind in vocabulary.types):
            raise Error("the tokenizer's token types are damaged")
        super().__init__(data)
        self.bpe = ScoredBPE(pieces, scores, vocabulary.adds_space)
        self.bpe.ids |= {pieces[token]: token for token in vocabulary.ids(TokenType.NORMAL).values()}
        self.adds_space, self.vocab_size = vocabulary.adds_space, len(pieces)
        self._special = vocabulary.ids(*SPECIAL)
        self._finders = {True: any_of(self._special), False: any_of(vocabulary.ids(TokenType.ADDED))}

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> TypedBPE:
        stored = {key: value for key, value in vars(vocabulary).items() if value is not None}
        return cls(json.dumps(stored, ensure_ascii=False).encode())

    def _encode(self, text: str, control_tokens: bool) -> list[int]:
        tokens, parts = [], self._finders[control_tokens].split(text)  # text and special tokens take turns
        for index, part in enumerate(parts):
            if index and index % 2 == 0 and self._vocabulary.strips(parts[index - 1]):
                part = part.lstrip()
            tokens += [self._special[part]] if index % 2 else self.bpe.encode(part.replace("▁", " "))
        return tokens

    def token_id(self, spelling: str) -> int | None:
        return self.bpe.ids.get(spelling.replace("▁", " "))

    def _special_ids(self) -> Iterable[int]:
        return self._special.values()

    def piece(self, token: int) -> bytes:
        silent = self._vocabulary.types[token] in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED)
        return b"" if silent else spelled_bytes(self.spelling(token))

    def spelling(self, token: int) -> str:
        return self._vocabulary.spellings[token]

    def vocabulary(self) -> Vocabulary:
        return self._vocabulary
