"""What every kind of tokenizer offers."""

import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from typing import ClassVar

from ..errors import Error
from .vocabulary import Vocabulary

MAX_CHARACTERS_PER_TOKEN = 256  # above any real vocabulary's longest piece
_PART = 1 << 15  # characters

_ENDS = ["</s>", "<|end_of_text|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>"]
_ENDS += ["<eos>", "<end_of_turn>", "<turn|>"]  # Gemma's
MARKER = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # fine-tunes often forget to mark these as special
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer(ABC):
    kind: ClassVar[str]  # the usual name of its file
    data: bytes  # that file's content
    vocab_size: int
    bos_id: int | None = None
    eos_id: int | None = None
    adds_bos: bool = True  # prompts start with BOS
    adds_space: bool = True  # encoding puts a space before the text, and decoding takes it off
    unembedded: tuple[str, ...] = ()  # added tokens that were left out, since the model has no rows for them
    reads_control_tokens: ClassVar[bool] = True  # `encode` can find them in a text

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.named_tokens: dict[str, str | None] = {}  # spellings, by the names that templates know them by

    @abstractmethod
    def _encode(self, text: str, control_tokens: bool) -> list[int]: ...

    @abstractmethod
    def piece(self, token: int) -> bytes:
        """A token's text, which may be part of a UTF-8 character. Control tokens have none."""

    @abstractmethod
    def spelling(self, token: int) -> str:
        """A token as its vocabulary writes it."""

    @abstractmethod
    def token_id(self, spelling: str) -> int | None: ...

    @abstractmethod
    def vocabulary(self) -> Vocabulary:
        """For writing another file format. Raises `Error` with what that would lose."""

    def encode(self, text: str, bos: bool = False, control_tokens: bool = True) -> list[int]:
        """If `control_tokens` is false, a spelling such as `<|im_end|>` is encoded as plain text."""
        if not isinstance(text, str):
            raise Error(f"the text must be a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Error(f"the text is not valid UTF-8 at character {error.start}") from None
        tokens = self._encode(text, bool(control_tokens))
        if bos and self.bos_id is not None and tokens[:1] != [self.bos_id]:
            tokens.insert(0, self.bos_id)
        return tokens

    def far_exceeds(self, text: str, count: int) -> bool:
        """Whether a text surely has more than `count` tokens. It is quick, however long the text is."""
        if len(text) > count * MAX_CHARACTERS_PER_TOKEN:
            return True
        parts = (text[stop - _PART : stop] for stop in range(_PART, len(text), _PART))
        counts = (len(self.encode(part.encode(errors="replace").decode())) for part in parts)
        return any(total > 2 * count for total in accumulate(counts))  # cutting the text adds a few tokens

    def encode_plain(self, text: str) -> list[int]:
        """Encode so that no control token results, not even one that the tokenizer's file calls ordinary."""
        typed = {token: spelling for spelling, token in self.control_tokens.items() if spelling in text}
        tokens = []
        for token in self.encode(text, control_tokens=False):
            tokens += self.byte_tokens(typed[token].encode()) if token in typed else [token]
        return tokens

    def byte_tokens(self, data: bytes) -> list[int]:
        """A token for each byte that the vocabulary has one for."""
        return [self._token_of_byte[byte] for byte in data if byte in self._token_of_byte]

    @cached_property
    def _token_of_byte(self) -> dict[int, int]:
        return {piece[0]: token for token in range(self.vocab_size) if len(piece := self.piece(token)) == 1}

    @cached_property
    def control_tokens(self) -> dict[str, int]:
        """By their spelling: the tokens that give a prompt its structure, and that no message may hold."""
        return {
            spelling: token
            for token in self._special_ids()
            if (spelling := self.spelling(token))
            and (token == self.eos_id or MARKER.fullmatch(spelling) or not self.piece(token))
        }

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        """Finds control tokens in a text. After `split`, they are the items with odd indices."""
        return any_of(self.control_tokens)

    def _special_ids(self) -> Iterable[int]:
        """The ids that might be control tokens."""
        return range(self.vocab_size)

    @property
    def prefix(self) -> list[int]:
        """What the model's prompts start with: BOS, or nothing."""
        return [self.bos_id] if self.adds_bos and self.bos_id is not None else []

    @property
    def has_channels(self) -> bool:
        """As gpt-oss has. Its reply is several messages, so `<|end|>` does not end the reply."""
        return None not in map(self.token_id, ("<|channel|>", "<|message|>"))

    def end_ids(self) -> list[int]:
        """The control tokens that are spelled as the end of a text or a turn, for files that list none."""
        tokens = map(
            self.token_id, _ENDS + (["<|return|>", "<|call|>"] if self.has_channels else ["<|end|>"])
        )
        return [token for token in tokens if token is not None and not self.piece(token)]

    def decode(self, token_ids: Iterable[int]) -> str:
        text = b"".join(map(self.piece, checked_ids(token_ids, self.vocab_size))).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text


def checked_ids(token_ids: Iterable[int], vocab_size: int) -> list[int]:
    if isinstance(token_ids, bytes | bytearray):
        raise Error("bytes are neither text nor token ids; decode them first")
    try:
        tokens = [operator.index(token) for token in token_ids]
    except TypeError:
        raise Error("token ids must be a list of whole numbers") from None
    for token in tokens:
        if not 0 <= token < vocab_size:
            raise Error(f"token id {token} is out of range: the vocabulary has ids 0 to {vocab_size - 1}")
    return tokens


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, spellings), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def spelled_bytes(spelling: str) -> bytes:
    """The text of a piece in sentencepiece's spelling, where `<0x0A>` is a byte and `▁` a space."""
    byte = _BYTE_TOKEN.fullmatch(spelling)
    return bytes.fromhex(byte[1]) if byte else spelling.replace("▁", " ").encode()
