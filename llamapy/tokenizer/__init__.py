"""Text to token ids and back."""

from collections.abc import Callable

from .base import Tokenizer
from .stream import TextStream
from .tokenizer_bin import TokenizerBin
from .typed_bpe import TypedBPE
from .vocabulary import TokenType, Vocabulary
from .wrappers import HuggingFaceTokenizer, SentencePieceTokenizer

KINDS: dict[str, Callable[[bytes], Tokenizer]] = {
    kind.kind: kind for kind in (TokenizerBin, TypedBPE, SentencePieceTokenizer, HuggingFaceTokenizer)
}

__all__ = [
    "KINDS",
    "HuggingFaceTokenizer",
    "SentencePieceTokenizer",
    "TextStream",
    "TokenType",
    "Tokenizer",
    "TokenizerBin",
    "TypedBPE",
    "Vocabulary",
]
