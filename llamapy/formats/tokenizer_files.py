"""Opening a tokenizer file of any kind, and finding the one that belongs to a model."""

import os
import re
from pathlib import Path

from ..errors import Error
from ..progress import notice
from ..tokenizer import HuggingFaceTokenizer, SentencePieceTokenizer, Tokenizer, TokenizerBin
from . import bpe_files
from .diagnose import about, is_pickle, read_head
from .gguf import header, vocabulary

MAX_TOKENIZER_BYTES = 128 << 20  # bytes; real ones reach about 35 MB
FOLDER_FILES = "tokenizer.json", "tokenizer.model", *bpe_files.READERS  # in order of preference
NO_TOKENIZER = f"no {', '.join(FOLDER_FILES[:-1])} or {FOLDER_FILES[-1]} here"
_TIKTOKEN = re.compile(rb"([A-Za-z0-9+/]+=* \d+\r?\n){2}")  # lines of base64 and a rank


def is_tokenizer(head: bytes) -> bool:
    marked = re.search(rb'<unk>|<0x00>|"added_tokens"|"truncation"', head) or _TIKTOKEN.match(head)
    return bool(marked) and not head.startswith(b"LLAMAPY")


def tokenizer_in(folder: Path) -> Path | None:
    return next(filter(os.path.lexists, (folder / name for name in FOLDER_FILES)), None)


def read_tokenizer(path: Path, rows: int = 0) -> Tokenizer:
    """`rows` are those of the model's embedding, if they are known."""
    with about(path):
        head = read_head(path)
        if head.startswith(header.MAGIC):
            return vocabulary.read_tokenizer(header.read(path).keys)
        is_model = head.startswith((b"LLAMAPY", b"24ka")) or is_pickle(head)
        if is_model or path.stat().st_size > MAX_TOKENIZER_BYTES:
            raise Error("this is a model, or something else too large for a tokenizer")
        if reader := bpe_files.READERS.get(path.name):
            return reader(path)
        if head[2:4] == b"\0\0":  # the length of the longest piece, as a 32-bit integer
            return TokenizerBin(path.read_bytes())
        if re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', head):
            tokenizer = HuggingFaceTokenizer(path.read_bytes())
            return tokenizer.fitted_to(rows) if rows else tokenizer
        if _TIKTOKEN.match(head):
            raise Error("this is a tiktoken vocabulary, as Llama 3's is; give its tokenizer.json with -z")
        return SentencePieceTokenizer(path.read_bytes())


def find_tokenizer(given: Path | None, places: list[Path], vocab_size: int) -> Tokenizer:
    if found := [given] if given else [place for place in places if place.exists()]:
        return fitting_tokenizer(found, vocab_size)
    raise Error(f"no tokenizer found at {', '.join(map(str, dict.fromkeys(places)))}; name one with -z")


def fitting_tokenizer(paths: list[Path], vocab_size: int) -> Tokenizer:
    """The first that has the model's size. A model may have a few spare rows, to round its size up."""
    problems = []
    for path in paths:
        try:
            tokenizer = read_tokenizer(path, vocab_size)
            with about(path):
                if not 0.9 * vocab_size <= tokenizer.vocab_size <= vocab_size:
                    sizes = f"it has {tokenizer.vocab_size} tokens, but the model has {vocab_size}"
                    raise Error(f"wrong tokenizer: {sizes}; name the right one with -z")
        except Error as error:
            problems.append(error)
        else:
            notice(f"tokenizer: {path}")
            return tokenizer
    raise problems[0]
