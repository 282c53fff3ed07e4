"""Text to token ids and back."""

from .base import Tokenizer
from .scored_bpe import ScoredBPE
from .stream import TextStream
from .wrappers import HuggingFaceTokenizer, SentencePieceTokenizer

KINDS: dict[str, type[Tokenizer]] = {
    kind.kind: kind for kind in (ScoredBPE, SentencePieceTokenizer, HuggingFaceTokenizer)
}

__all__ = ["KINDS", "HuggingFaceTokenizer", "ScoredBPE", "SentencePieceTokenizer", "TextStream", "Tokenizer"]
