"""The tokenizers whose own libraries do the encoding."""

import json
from collections.abc import Iterable
from copy import deepcopy
from functools import cached_property
from typing import Any

from ..errors import Error
from ..progress import notice
from . import tokenizer_json
from .base import Tokenizer, spelled_bytes
from .typed_bpe import TypedBPE
from .vocabulary import TokenType, Vocabulary


class SentencePieceTokenizer(Tokenizer):
    kind = "tokenizer.model"
    reads_control_tokens = False

    def __init__(self, data: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        super().__init__(data)
        try:
            self._library = library = SentencePieceProcessor(model_proto=data)
            library.id_to_piece(list(range(library.vocab_size())))  # fails if a piece is not UTF-8
        except RuntimeError, ValueError:
            raise Error("not a sentencepiece model, or a truncated or damaged one") from None
        self.vocab_size = library.vocab_size()
        self.bos_id, self.eos_id = (None if i < 0 else i for i in (library.bos_id(), library.eos_id()))
        self.adds_space = library.normalize("a").startswith("▁")

    def _encode(self, text: str, control_tokens: bool) -> list[int]:
        return self._library.encode(text)

    def piece(self, token: int) -> bytes:
        if self._library.is_control(token) or self._library.is_unknown(token):
            return self._library.decode([token]).encode()
        return spelled_bytes(self.spelling(token))

    def spelling(self, token: int) -> str:
        return self._library.id_to_piece(token)

    def token_id(self, spelling: str) -> int | None:
        token = self._library.piece_to_id(spelling)
        return token if self.spelling(token) == spelling else None

    def vocabulary(self) -> Vocabulary:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

        model = ModelProto.FromString(self.data)
        if model.trainer_spec.model_type != TrainerSpec.BPE:
            raise Error("a sentencepiece tokenizer that is not BPE")
        if model.normalizer_spec.precompiled_charsmap:
            raise Error(f"the tokenizer's normalisation ({model.normalizer_spec.name})")
        if model.normalizer_spec.remove_extra_whitespaces:  # llama2.c trains with it, and runs without
            notice("the converted tokenizer keeps repeated spaces, which tokenizer.model drops")
        spellings, types, scores = ([getattr(p, x) for p in model.pieces] for x in ("piece", "type", "score"))
        return Vocabulary(spellings, types, scores, self.adds_space)


_TOKEN_FLAGS = {"special", "single_word", "lstrip", "rstrip", "normalized"}
# Byte-level BPE spells each byte as one visible character: itself if it is one, else the next from U+0100.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
_NOT_UTF_8 = {0xC0, 0xC1, *range(0xF5, 0x100)}
_SPELLING_OF = {byte: character for character, byte in _BYTE_OF.items()}


def byte_level_spelling(piece: bytes) -> str:
    return piece.decode("latin-1").translate(_SPELLING_OF)


class HuggingFaceTokenizer(Tokenizer):
    kind = "tokenizer.json"

    def __init__(self, data: bytes) -> None:
        import tokenizers

        super().__init__(data)
        try:
            self._library = library = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
        except Exception as error:  # the library raises nothing more specific
            raise Error(f"not a tokenizer.json, or a truncated or damaged one ({error})") from None
        library.no_truncation()  # a saved setting must not cut or pad a prompt
        library.no_padding()
        added = library.get_added_tokens_decoder()
        self.vocab_size = max([library.get_vocab_size(with_added_tokens=False), *(i + 1 for i in added)])
        self._control = {token for token, entry in added.items() if entry.special}
        # DeepSeek adds `ü` and the like. As bytes they could be part of no text, so they are the letters.
        self._letters = {token for token, entry in added.items() if _BYTE_OF.get(entry.content) in _NOT_UTF_8}

        decoder = json.loads(library.decoder.__getstate__()) if library.decoder else {"type": "none"}
        steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
        self._byte_level = steps.keys() == {"ByteLevel"}
        if not self._byte_level and steps.keys() - {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
            names = ", ".join(steps)
            raise Error(f"the tokenizer's decoder ({names}) is neither byte-level nor sentencepiece's")
        prepends = steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        self.adds_space = prepends or "Strip" in steps

        probe = library.encode("a")
        self.adds_bos = probe.special_tokens_mask[:1] == [1]
        self.bos_id = probe.ids[0] if self.adds_bos else None

    @classmethod
    def of(cls, vocabulary: Vocabulary, space_after_special: bool = True) -> HuggingFaceTokenizer:
        return cls(tokenizer_json.serialize(vocabulary, space_after_special))

    def fitted_to(self, rows: int) -> HuggingFaceTokenizer:
        """Without the added tokens from `rows` on. A pad token is often added without a row."""
        added, spare = self._library.get_added_tokens_decoder(), range(rows, self.vocab_size)
        if not (spare and all(token in added for token in spare)):
            return self
        content = json.loads(self._library.to_str())
        content["added_tokens"] = [entry for entry in content["added_tokens"] if entry["id"] < rows]
        fitted = HuggingFaceTokenizer(json.dumps(content, ensure_ascii=False).encode())
        fitted.unembedded = tuple(map(self.spelling, spare))
        return fitted

    def with_tokens(self, entries: list[dict[str, Any]]) -> HuggingFaceTokenizer:
        """With these among its added tokens. One that it has no id for gets the next."""
        from tokenizers import AddedToken

        present = {token.content for token in self._library.get_added_tokens_decoder().values()}
        if not (entries := [entry for entry in entries if entry["content"] not in present]):
            return self
        library = deepcopy(self._library)
        for entry in entries:
            flags = {key: bool(entry[key]) for key in entry.keys() & _TOKEN_FLAGS}
            library.add_tokens([AddedToken(entry["content"], **flags)])
        return HuggingFaceTokenizer(library.to_str().encode())

    def with_nfc(self) -> HuggingFaceTokenizer:
        content = json.loads(self._library.to_str()) | {"normalizer": {"type": "NFC"}}
        return HuggingFaceTokenizer(json.dumps(content, ensure_ascii=False).encode())

    def token_id(self, spelling: str) -> int | None:
        return self._library.token_to_id(spelling)

    def _encode(self, text: str, control_tokens: bool) -> list[int]:
        library = self._library if control_tokens else self._without_control_tokens
        try:  # unlike `encode`, this lets other threads run meanwhile
            return library.encode_batch_fast([text], add_special_tokens=False)[0].ids
        except Exception as error:  # the library raises nothing more specific
            raise Error(f"the tokenizer cannot encode this text ({error})") from None

    def _special_ids(self) -> Iterable[int]:
        return self._library.get_added_tokens_decoder()

    @cached_property
    def _without_control_tokens(self) -> Any:
        """A copy, because threads share the library's object and this is a setting of it."""
        library = deepcopy(self._library)
        library.encode_special_tokens = True
        return library

    def spelling(self, token: int) -> str:
        return self._library.id_to_token(token) or ""

    def vocabulary(self) -> Vocabulary:
        spellings = list(map(self.spelling, range(self.vocab_size)))
        vocabulary = tokenizer_json.describe(json.loads(self._library.to_str()), spellings, self._byte_level)
        if vocabulary.scores:  # scores rank pieces, and merges rank pairs. Check that both give the same ids
            words = " ".join(vocabulary.ids(TokenType.NORMAL)).replace("▁", " ").split()
            text = " ".join(words[:: len(words) // 4000 + 1])
            if TypedBPE.of(vocabulary).encode(text) != self.encode(text):
                raise Error("the order of the tokenizer's merges")
        return vocabulary

    def piece(self, token: int) -> bytes:
        spelling = "" if token in self._control else self.spelling(token)
        if not self._byte_level:
            return spelled_bytes(spelling)
        if token in self._letters:
            return spelling.encode()
        try:
            return bytes(_BYTE_OF[character] for character in spelling)
        except KeyError:  # an added token, which is plain text
            return spelling.encode()
