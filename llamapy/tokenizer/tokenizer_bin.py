"""llama2.c's `tokenizer.bin`: the longest piece's length, then each piece's score, length and bytes."""

import struct

from ..errors import Error
from .base import Tokenizer, spelled_bytes
from .scored_bpe import ScoredBPE
from .vocabulary import BYTE_SPELLINGS, SPECIAL, TokenType, Vocabulary

# The file has no types: every vocabulary starts with these tokens.
_FIRST_TYPES = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, *[TokenType.BYTE] * 256]


class TokenizerBin(Tokenizer):
    kind = "tokenizer.bin"
    bos_id, eos_id = 1, 2
    reads_control_tokens = False

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._pieces, self._scores = _parse(data)
        self._bpe, self.vocab_size = ScoredBPE(self._pieces, self._scores, adds_space=True), len(self._pieces)

    def _encode(self, text: str, control_tokens: bool) -> list[int]:
        return self._bpe.encode(text)

    def token_id(self, spelling: str) -> int | None:
        return self._bpe.ids.get(spelling.replace("▁", " "))

    def piece(self, token: int) -> bytes:
        return b"" if token in (self.bos_id, self.eos_id) else spelled_bytes(self._pieces[token])

    def spelling(self, token: int) -> str:
        return self._pieces[token].strip("\n") if token in (1, 2) else self._pieces[token].replace(" ", "▁")

    def vocabulary(self) -> Vocabulary:
        types = _FIRST_TYPES + [TokenType.NORMAL] * (self.vocab_size - len(_FIRST_TYPES))
        spellings = list(map(self.spelling, range(self.vocab_size)))
        return Vocabulary(spellings, list(map(int, types)), self._scores, adds_space=True)


def _parse(data: bytes) -> tuple[list[str], list[float]]:
    """The file has no count, so this reads to its end."""
    pieces: list[str] = []
    scores: list[float] = []
    longest, offset = int.from_bytes(data[:4], "little"), 4
    while offset + 8 <= len(data):
        score, length = struct.unpack_from("<fI", data, offset)
        if not 0 < length <= longest or score != score:
            raise Error(f"not a tokenizer, or a damaged one: token {len(scores)} makes no sense")
        offset += 8 + length
        pieces.append(data[offset - length : offset].decode(errors="replace"))
        scores.append(score)
    if offset != len(data):
        raise Error(f"the tokenizer is truncated after {len(scores)} tokens; download it again")
    if pieces[3:4] == ["\0"]:
        raise Error("this tokenizer.bin spells bytes in the old way; use tokenizer.model, or export it again")
    if pieces[3:259] != BYTE_SPELLINGS:
        raise Error("not a llama2.c tokenizer: tokens 3 to 258 are not the bytes")
    return pieces, scores


def serialize(vocabulary: Vocabulary) -> bytes:
    """Raises `Error` with what the file would lose."""
    if vocabulary.scores is None:
        raise Error("a byte-level tokenizer")
    spellings = vocabulary.spellings
    if spellings[3:259] != BYTE_SPELLINGS or not all(spellings) or not vocabulary.adds_space:
        raise Error("a tokenizer unlike Llama 2's in its bytes or its leading space")
    if added := [spelling for spelling, token in vocabulary.ids(*SPECIAL).items() if token > 2]:
        raise Error(f"the special token {added[0]!r}")
    pieces = [spelling.replace("▁", " ").encode() for spelling in vocabulary.spellings]
    pieces[1:3] = [b"\n%b\n" % piece for piece in pieces[1:3]]
    pairs = zip(pieces, vocabulary.scores, strict=True)
    records = (struct.pack("<fI", score, len(piece)) + piece for piece, score in pairs)
    return struct.pack("<I", max(map(len, pieces))) + b"".join(records)
