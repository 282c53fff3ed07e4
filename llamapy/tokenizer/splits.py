"""The pre-tokenizers: how each byte-level vocabulary cuts a text into words before it merges bytes."""

from typing import NamedTuple


class Split(NamedTuple):
    patterns: tuple[str, ...]  # each cuts up what the one before left
    whole_words: bool = False  # a word that is a token is not merged anew
    adds_bos: bool = False


_SPACES = r"\s+(?!\S)|\s+"
GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|" + _SPACES
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
_WHOLE_CASED_WORDS = _CASED_WORDS.replace("|", f"{_ENDINGS}?|")
_SIGNS, _BREAKS = r"| ?[^\s\p{L}\p{N}]+", r"|\s*[\r\n]+|" + _SPACES
_LLAMA_3 = _WORDS + r"\p{N}{1,3}" + _SIGNS + r"[\r\n]*" + _BREAKS

# DeepSeek's patterns are spelled exactly as in its tokenizer.json files, which are recognised by them.
_CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b"
    "\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b"
    "\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb"
    "\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4"
    "\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"
    "\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df"
    "\U0001e900-\U0001e943"
)
_LINE_ENDS, _EASTERN = "[\r\n]", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_LLM = _LINE_ENDS, rf"\s?[{_CASED_LETTERS}]+", _PUNCTUATION, r"\s+$", _EASTERN, r"\p{N}"
_DEEPSEEK_CODER = _LINE_ENDS, r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, r"\p{N}"
_DEEPSEEK_3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|" + _SPACES,
)

# By GGUF's names. Where several mean the same, the first is the one to write.
SPLITS = {
    name: split
    for names, split in {
        "llama-bpe llama3 llama-v3 falcon3 pixtral": Split((_LLAMA_3,), True, True),
        "smaug-bpe dbrx": Split((_LLAMA_3,)),
        "qwen2 deepseek-r1-qwen": Split((_WORDS + r"\p{N}" + _SIGNS + r"[\r\n]*" + _BREAKS,)),
        "smollm starcoder refact command-r": Split((r"\p{N}", GPT_2)),
        "gpt-2 phi-2 mpt olmo": Split((GPT_2,)),
        "gpt-4o": Split((_WHOLE_CASED_WORDS + r"\p{N}{1,3}" + _SIGNS + r"[\r\n/]*" + _BREAKS,), True),
        "tekken": Split((_CASED_WORDS + r"\p{N}" + _SIGNS + r"[\r\n/]*" + _BREAKS,), True, True),
        "deepseek-llm": Split(_DEEPSEEK_LLM),
        "deepseek-coder": Split(_DEEPSEEK_CODER),
        "deepseek-v3": Split(_DEEPSEEK_3),
    }.items()
    for name in names.split()
}
