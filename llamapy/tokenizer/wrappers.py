"""The tokenizers whose own libraries do the encoding."""

import json

from ..errors import Error
from .base import Tokenizer, spelled_bytes


class SentencePieceTokenizer(Tokenizer):
    kind = "tokenizer.model"

    def __init__(self, data: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        super().__init__(data)
        try:
            self._library = library = SentencePieceProcessor(model_proto=data)
        except (RuntimeError, ValueError):
            raise Error("not a sentencepiece model, or a truncated or damaged one") from None
        self.vocab_size = library.vocab_size()
        self.bos_id, self.eos_id = (None if i < 0 else i for i in (library.bos_id(), library.eos_id()))
        self.adds_space = library.normalize("a").startswith("▁")

    def _encode(self, text: str) -> list[int]:
        return self._library.encode(text)

    def piece(self, token: int) -> bytes:
        if self._library.is_control(token) or self._library.is_unknown(token):
            return self._library.decode([token]).encode()
        return spelled_bytes(self._library.id_to_piece(token))


# Byte-level BPE spells each byte as one visible character: itself if it is one, else the next from U+0100.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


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

        decoder = json.loads(library.decoder.__getstate__()) if library.decoder else {"type": "none"}
        steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
        self._byte_level = steps.keys() == {"ByteLevel"}
        if not self._byte_level and not steps.keys() <= {
            "Metaspace",
            "Replace",
            "ByteFallback",
            "Fuse",
            "Strip",
        }:
            raise Error(
                f"the tokenizer's decoder ({', '.join(steps)}) is neither byte-level nor sentencepiece's"
            )
        self.adds_space = (
            "Strip" in steps or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        )

        probe = library.encode("a")
        self.adds_bos = probe.special_tokens_mask[:1] == [1]
        self.bos_id = probe.ids[0] if self.adds_bos else None

    def token_id(self, spelling: str) -> int | None:
        return self._library.token_to_id(spelling)

    def _encode(self, text: str) -> list[int]:
        return self._library.encode(text, add_special_tokens=False).ids

    def piece(self, token: int) -> bytes:
        spelling = "" if token in self._control else self._library.id_to_token(token) or ""
        if not self._byte_level:
            return spelled_bytes(spelling)
        try:
            return bytes(_BYTE_OF[character] for character in spelling)
        except KeyError:  # an added token, which is plain text
            return spelling.encode()
