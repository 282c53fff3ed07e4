"""llama2.c's `tokenizer.bin`: byte-pair encoding in which every piece has a score."""

import heapq
import struct
from itertools import pairwise

from ..errors import Error
from .base import Tokenizer, spelled_bytes

FIRST_BYTE_TOKEN = 3  # after <unk>, BOS and EOS come <0x00> to <0xFF>


class ScoredBPE(Tokenizer):
    kind = "tokenizer.bin"
    bos_id, eos_id = 1, 2

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._spellings, scores = _parse(data)
        self.vocab_size = len(scores)
        self._ids = {spelling: token for token, spelling in enumerate(self._spellings)}
        rank_of = {score: rank for rank, score in enumerate(sorted(set(scores), reverse=True))}
        self._ranks = {
            spelling: rank_of[score] for spelling, score in zip(self._spellings, scores, strict=True)
        }
        self._joinable = {pair for spelling in self._spellings for pair in pairwise(spelling)}

    def piece(self, token: int) -> bytes:
        return b"" if token in (self.bos_id, self.eos_id) else spelled_bytes(self._spellings[token])

    def _encode(self, text: str) -> list[int]:
        if not text:
            return []
        # No token can reach across two characters that are neighbours in no piece. Cutting there gives
        # words, more or less, and each distinct one need be merged only once.
        text = " " + text
        cuts = [i for i, pair in enumerate(pairwise(text), 1) if pair not in self._joinable]
        words = [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]
        merged = {word: self._merge(word) for word in set(words)}
        return [token for word in words for token in merged[word]]

    def _merge(self, word: str) -> list[int]:
        """Start from characters, and keep joining the neighbours that make the best-scoring piece."""
        symbols: list[str] = []
        for character in word:
            if character in self._ids:
                symbols.append(character)
            else:
                symbols += [self._spellings[FIRST_BYTE_TOKEN + byte] for byte in character.encode()]

        # A linked list and a heap, so that a join costs O(log n). A symbol that was joined leftwards is "".
        count, ranks = len(symbols), self._ranks
        before, after = list(range(-1, count - 1)), list(range(1, count + 1))
        joins: list[int] = []  # rank * count + left: the best first, and the leftmost of equals

        def rank_at(left: int) -> int | None:
            if left < 0 or not symbols[left] or after[left] == count:
                return None
            return ranks.get(symbols[left] + symbols[after[left]])

        def offer(left: int) -> None:
            if (rank := rank_at(left)) is not None:
                heapq.heappush(joins, rank * count + left)

        for left in range(count):
            offer(left)
        while joins:
            rank, left = divmod(heapq.heappop(joins), count)
            if rank_at(left) != rank:  # one of the two has changed since
                continue
            right = after[left]
            symbols[left], symbols[right] = symbols[left] + symbols[right], ""
            after[left] = after[right]
            if after[left] < count:
                before[after[left]] = left
            offer(before[left])
            offer(left)
        return [self._ids[symbol] for symbol in symbols if symbol]


def _parse(data: bytes) -> tuple[list[str], list[float]]:
    """The longest piece's length, then a score, a length and the bytes of each piece, to the file's end."""
    spellings: list[str] = []
    scores: list[float] = []
    longest, offset = int.from_bytes(data[:4], "little"), 4
    while offset + 8 <= len(data):
        score, length = struct.unpack_from("<fI", data, offset)
        if not 0 < length <= longest or score != score:
            raise Error(f"not a tokenizer, or a damaged one: token {len(scores)} makes no sense")
        offset += 8 + length
        spellings.append(data[offset - length : offset].decode(errors="replace"))
        scores.append(score)
    if offset != len(data):
        raise Error(f"the tokenizer is truncated after {len(scores)} tokens; download it again")
    byte_tokens = spellings[FIRST_BYTE_TOKEN : FIRST_BYTE_TOKEN + 256]
    if byte_tokens[:1] == ["\0"]:
        raise Error("this tokenizer.bin spells bytes in the old way; use tokenizer.model, or export it again")
    if byte_tokens != [f"<0x{byte:02X}>" for byte in range(256)]:
        raise Error("not a llama2.c tokenizer: tokens 3 to 258 are not the bytes")
    return spellings, scores
