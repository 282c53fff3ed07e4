"""Byte-pair encoding (BPE): from a text to the ids of pieces in a vocabulary. Every piece has a score."""

import heapq
from collections.abc import Sequence
from itertools import pairwise

from ..errors import Error


class ScoredBPE:
    """Llama 2's kind, which starts from characters."""

    def __init__(self, pieces: list[str], scores: list[float], adds_space: bool = False) -> None:
        self.ids = {piece: token for token, piece in enumerate(pieces)}
        self._adds_space = adds_space  # before the text, so that its first word is like any other
        rank_of = {score: rank for rank, score in enumerate(sorted(set(scores), reverse=True))}
        self._ranks = {piece: rank_of[score] for piece, score in zip(pieces, scores, strict=True)}
        self._joinable = {pair for piece in pieces for pair in pairwise(piece)}

    def encode(self, text: str) -> list[int]:
        words = self._words(" " + text if self._adds_space else text) if text else []
        tokens = {word: self._merge(word) for word in set(words)}  # each distinct word only once
        return [token for word in words for token in tokens[word]]

    def _words(self, text: str) -> list[str]:
        """Cut between two characters that are neighbours in no piece, since no token can span them."""
        cuts = [i for i, pair in enumerate(pairwise(text), 1) if pair not in self._joinable]
        return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]

    def _merge(self, word: str) -> list[int]:
        """Keep joining the two neighbours that make the best-scoring piece, until no two make a piece."""
        # Searching all pairs for each join would be slow in a long word. So a heap keeps the possible joins
        # in order, and `before` and `after` link each symbol to its neighbours.
        symbols, count = list(word), len(word)  # a symbol is some joined characters, or "" once used up
        before, after = list(range(-1, count - 1)), list(range(1, count + 1))
        joins: list[tuple[int, int]] = []  # (rank, left symbol). Rank 0 has the best score

        def rank_at(left: int) -> int | None:
            if left < 0 or not symbols[left] or after[left] == count:
                return None
            return self._ranks.get(symbols[left] + symbols[after[left]])

        def offer(left: int) -> None:
            if (rank := rank_at(left)) is not None:
                heapq.heappush(joins, (rank, left))

        for left in range(count):
            offer(left)
        while joins:
            rank, left = heapq.heappop(joins)
            if rank_at(left) != rank:  # one of the two has joined another since this was offered
                continue
            right = after[left]
            symbols[left], symbols[right] = symbols[left] + symbols[right], ""
            after[left] = after[right]
            if after[left] < count:
                before[after[left]] = left
            offer(before[left])
            offer(left)
        return [token for symbol in symbols if symbol for token in self._ids_of(symbol)]

    def _ids_of(self, symbol: str) -> list[int]:
        """A character that is no piece becomes tokens for its bytes, or else the token for "unknown"."""
        if symbol in self.ids:
            return [self.ids[symbol]]
        for pieces in [f"<0x{byte:02X}>" for byte in symbol.encode()], ["<unk>"]:
            if all(piece in self.ids for piece in pieces):
                return [self.ids[piece] for piece in pieces]
        raise Error(f"the vocabulary has no token for {symbol!r}")


class ByteLevelBPE(ScoredBPE):
    """As in SmolLM2 and Llama 3: patterns cut the text into words, and it starts from their bytes."""

    def __init__(self, pieces: list[bytes], scores: list[float], patterns: Sequence[str]) -> None:
        super().__init__([piece.decode("latin-1") for piece in pieces], scores)  # a character for each byte
        self._patterns = patterns

    def _words(self, text: str) -> list[str]:
        import regex  # unlike `re`, it knows classes such as \p{L}, for any letter

        words = [text]
        for pattern in self._patterns:
            words = [part for word in words for part in regex.split(f"({pattern})", word) if part]
        return [word.encode().decode("latin-1") for word in words]
