"""Byte-pair encoding in which every piece has a score, as in llama2.c and sentencepiece."""

import heapq
from itertools import pairwise

from ..errors import Error
from .base import Tokenizer
from .vocabulary import BYTE_SPELLINGS


class ScoredBPE(Tokenizer):
    def __init__(self, data: bytes, pieces: list[str], scores: list[float]) -> None:
        super().__init__(data)
        self.vocab_size = len(pieces)
        self._ids = {piece: token for token, piece in enumerate(pieces)}
        rank_of = {score: rank for rank, score in enumerate(sorted(set(scores), reverse=True))}
        self._ranks = {piece: rank_of[score] for piece, score in zip(pieces, scores, strict=True)}
        self._joinable = {pair for piece in pieces for pair in pairwise(piece)}

    def _encode(self, text: str, control_tokens: bool) -> list[int]:
        if not text:
            return []
        # No token can reach across two characters that are neighbours in no piece. Cutting there gives
        # words, more or less, and each distinct one need be merged only once.
        text = " " + text if self.adds_space else text
        cuts = [i for i, pair in enumerate(pairwise(text), 1) if pair not in self._joinable]
        words = [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]
        merged = {word: self._merge(word) for word in set(words)}
        return [token for word in words for token in merged[word]]

    def token_id(self, spelling: str) -> int | None:
        return self._ids.get(spelling.replace("▁", " "))

    def _merge(self, word: str) -> list[int]:
        """Start from characters, and keep joining the neighbours that make the best-scoring piece."""
        # A linked list and a heap, so that a join costs O(log n). A symbol that was joined leftwards is "".
        symbols, count, ranks = list(word), len(word), self._ranks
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
        return [token for symbol in symbols if symbol for token in self._tokens(symbol)]

    def _tokens(self, symbol: str) -> list[int]:
        """A character that is no piece is spelled in bytes."""
        if symbol in self._ids:
            return [self._ids[symbol]]
        try:
            return [self._ids[BYTE_SPELLINGS[byte]] for byte in symbol.encode()]
        except KeyError:
            if "<unk>" not in self._ids:
                raise Error(f"the vocabulary has no token for {symbol!r}") from None
            return [self._ids["<unk>"]]
