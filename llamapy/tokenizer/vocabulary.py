"""A tokenizer as plain lists, which is how it gets from one file format to another."""

from dataclasses import dataclass
from enum import IntEnum


class TokenType(IntEnum):
    """Numbered as in sentencepiece and GGUF."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # has no text
    ADDED = 4  # is found in a text before any merging
    UNUSED = 5
    BYTE = 6


SPECIAL = TokenType.UNKNOWN, TokenType.CONTROL, TokenType.ADDED
BYTE_SPELLINGS = [f"<0x{byte:02X}>" for byte in range(256)]


@dataclass
class Vocabulary:
    """Either sentencepiece's kind, with scores, or a byte-level one, with merges."""

    spellings: list[str]  # a space is `▁` in the first kind, and `Ġ` in the second
    types: list[int]
    scores: list[float] | None = None  # the best-scoring piece is made first
    adds_space: bool = False
    merges: list[str] | None = None  # "left right", the earliest first
    split: str | None = None  # which of `splits.SPLITS` cuts a text into words before that
    strips_after_special: bool | None = None  # Phi-3's special tokens swallow the white space after them

    def strips(self, spelling: str) -> bool:
        return bool(self.strips_after_special) and spelling not in ("<unk>", "<s>", "<|endoftext|>")

    def ids(self, *types: int) -> dict[str, int]:
        """The tokens of some types, by their spelling."""
        pairs = enumerate(zip(self.spellings, self.types, strict=True))
        return {spelling: token for token, (spelling, type) in pairs if type in types}
