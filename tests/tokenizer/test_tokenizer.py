"""Tokenizers against their reference libraries, and streaming."""

import json
import random

import pytest
import sentencepiece
import tokenizers
from support import AWKWARD, edit_json, sentencepiece_model, tokenizer_bin

from llamapy import Error
from llamapy.chat.reply import ReplyForm
from llamapy.chat.scanner import Scanner
from llamapy.formats.locate import open_tokenizer
from llamapy.formats.tokenizer_files import read_tokenizer
from llamapy.tokenizer import HuggingFaceTokenizer, TextStream, TokenizerBin, TypedBPE
from llamapy.tokenizer.tokenizer_bin import serialize


@pytest.fixture(scope="module")
def texts(data):
    return [*AWKWARD, (data / "wiki.test.raw").read_text(encoding="utf-8")]


def streamed(tokenizer, tokens, prompt=()):
    stream = TextStream(tokenizer, prompt)
    return [*map(stream.add, tokens), stream.flush()]


def test_tokenizer_json_matches_tokenizers(smollm, texts):
    ours, theirs = (
        read_tokenizer(smollm / "tokenizer.json"),
        tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json")),
    )
    for text in texts:
        tokens = ours.encode(text)
        assert tokens == theirs.encode(text).ids
        assert ours.decode(tokens) == theirs.decode(tokens) == "".join(streamed(ours, tokens))


@pytest.mark.parametrize("name", ["llama2-tokenizer.model", "llama2-tokenizer.bin"])
def test_llama_2_matches_sentencepiece(data, texts, name):
    ours = read_tokenizer(data / name)
    theirs = sentencepiece.SentencePieceProcessor(str(data / "llama2-tokenizer.model"))
    for text in texts:
        tokens = ours.encode(text, bos=True)
        assert tokens == theirs.encode(text, add_bos=True)
        assert ours.decode(tokens) == theirs.decode(tokens) == "".join(streamed(ours, tokens))


@pytest.mark.parametrize(
    ("name", "text", "tokens"),
    [
        ("tok512.bin", " Once", [410, 403]),
        ("tok512.bin", "a  b", [261, 410, 268]),
        ("tok512.model", "a  b", [261, 268]),
        ("llama2-tokenizer.bin", "a▁b", [263, 229, 153, 132, 29890]),
        ("llama2-tokenizer.model", "a▁b", [263, 289]),
    ],
)
def test_where_run_c_and_sentencepiece_differ(data, name, text, tokens):
    assert read_tokenizer(data / name).encode(text) == tokens


def test_a_sentencepiece_vocabulary_in_tokenizer_json(tmp_path, data):
    import transformers

    (tmp_path / "tokenizer.model").write_bytes((data / "llama2-tokenizer.model").read_bytes())
    theirs = transformers.LlamaTokenizer.from_pretrained(tmp_path, add_bos_token=True)
    ours = HuggingFaceTokenizer(theirs.backend_tokenizer.to_str().encode())
    for text in AWKWARD:
        tokens = ours.encode(text, bos=ours.adds_bos)
        assert tokens == theirs.encode(text.removeprefix("<s>"))  # never two BOS
        assert ours.decode(tokens) == theirs.backend_tokenizer.decode(tokens)
    text = (data / "wiki.test.raw").read_text(encoding="utf-8")[:100_000].strip()
    assert TypedBPE.of(ours.vocabulary()).encode(text) == ours.encode(text)


def test_saved_truncation_does_not_cut_a_prompt(tiny):
    content = json.loads((tiny / "tokenizer.json").read_text(encoding="utf-8"))
    content["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    assert len(HuggingFaceTokenizer(json.dumps(content).encode()).encode("#" * 50)) == 50


@pytest.mark.parametrize("seed", range(40))
def test_the_heap_merges_as_a_full_rescan_does(seed):
    rng = random.Random(seed)
    pieces = {"".join(rng.choices("ab ", k=rng.randint(2, 4))) for _ in range(25)}
    pieces = [*"ab ", *sorted(piece for piece in pieces if seed % 2 or " " not in piece.lstrip())]
    scores = {piece: rng.randrange(6) for piece in pieces}
    text = "".join(rng.choices("ab ", k=80))
    symbols = list(" " + text)
    while joins := [
        (-scores[s], i) for i in range(len(symbols) - 1) if (s := symbols[i] + symbols[i + 1]) in scores
    ]:
        _, i = min(joins)
        symbols[i : i + 2] = [symbols[i] + symbols[i + 1]]
    assert TokenizerBin(tokenizer_bin(pieces, scores.values())).encode(text) == [
        259 + pieces.index(s) for s in symbols
    ]


def test_a_character_is_never_split():
    tokenizer = TokenizerBin(tokenizer_bin())
    llama = [3 + byte for byte in "🦙".encode()]
    assert streamed(tokenizer, llama) == ["", "", "", "🦙", ""]
    assert streamed(tokenizer, llama[:2]) == ["", "", "\ufffd"]
    assert streamed(tokenizer, llama[3:], prompt=llama[:3]) == ["🦙", ""]


def test_only_the_start_of_a_text_loses_its_space():
    tokenizer, space_a = TokenizerBin(tokenizer_bin()), 262
    assert streamed(tokenizer, [space_a, space_a], prompt=[1]) == ["a", " a", ""]
    assert streamed(tokenizer, [space_a], prompt=[1, space_a]) == [" a", ""]


@pytest.mark.parametrize("seed", range(100))
def test_stop_strings_neither_lose_nor_repeat_text(seed):
    rng, tokenizer = random.Random(seed), TokenizerBin(tokenizer_bin(["a", "b", "ab", "bba", "é"]))
    tokens = rng.choices(range(259, 264), k=12)
    stop = ["".join(rng.choices("abé", k=rng.randint(2, 5))) for _ in range(2)]
    for count in range(len(tokens) + 1):
        text = tokenizer.decode(tokens[:count])
        if starts := [text.index(string) for string in stop if string in text]:
            text = text[: min(starts)]
            break
    scanner, (*pieces, rest) = Scanner(ReplyForm(None, stop).read), streamed(tokenizer, tokens)
    events = [event for piece in pieces for event in scanner.add(piece)] + scanner.add(rest, last=True)
    assert "".join(event.text for event in events) == text


def test_bad_text_and_ids():
    tokenizer = TokenizerBin(tokenizer_bin())
    with pytest.raises(Error, match="not valid UTF-8 at character 1"):
        tokenizer.encode("a\udcff")
    with pytest.raises(Error, match="token id -1 is out of range"):
        tokenizer.decode([-1])


def test_control_tokens_can_stay_text(tiny):
    tokenizer = read_tokenizer(tiny / "tokenizer.json")
    assert tokenizer.decode(tokenizer.encode("a</s>", control_tokens=False)) == "a</s>"
    assert tokenizer.encode("a</s>")[-1] == 1


def test_tokenizer_model_converts_to_llama2_c_s_own_file(data):
    for name in "tok512", "llama2-tokenizer":
        vocabulary = read_tokenizer(data / f"{name}.model").vocabulary()
        assert serialize(vocabulary) == (data / f"{name}.bin").read_bytes()


def test_llama_2_survives_each_conversion(data, texts):
    original = read_tokenizer(data / "llama2-tokenizer.model")
    as_json = HuggingFaceTokenizer.of(original.vocabulary())
    for converted in TypedBPE.of(original.vocabulary()), as_json, TypedBPE.of(as_json.vocabulary()):
        for text in [*texts[:-1], texts[-1][:100_000], *(" " * count + "a" for count in range(70))]:
            tokens = converted.encode(text, control_tokens=False)
            assert tokens == original.encode(text)
            assert converted.decode(tokens) == original.decode(tokens)


def test_merges_in_either_spelling(tiny):
    content = json.loads((tiny / "tokenizer.json").read_text(encoding="utf-8"))
    pairs = HuggingFaceTokenizer(json.dumps(content).encode()).vocabulary()
    content["model"]["merges"] = [" ".join(pair) for pair in content["model"]["merges"]]
    assert HuggingFaceTokenizer(json.dumps(content).encode()).vocabulary() == pairs
    content["model"]["merges"] = []
    with pytest.raises(Error, match="without merges"):
        HuggingFaceTokenizer(json.dumps(content).encode()).vocabulary()


def test_added_tokens_beside_a_tokenizer_model(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    added = {
        "300": {"content": "<|im_end|>", "special": True},
        "301": {"content": "<tool>", "special": False},
    }
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added, eos_token="<|im_end|>")
    tokenizer, the = open_tokenizer(tmp_path), read_tokenizer(tmp_path / "tokenizer.model").encode("the")
    assert tokenizer.encode("the<|im_end|><tool>", bos=True) == [1, *the, 300, 301]
    assert (tokenizer.eos_id, tokenizer.decode([300, 301])) == (300, "<tool>")


def test_tokenizer_files_that_we_cannot_use(tmp_path):
    old = tokenizer_bin().replace(b"\6\0\0\0<0x00>", b"\1\0\0\0\0")
    for content, message in (
        (old, "in the old way"),
        (sentencepiece_model().replace("▁the".encode(), b"\xff" * 6), "damaged"),
        (b"IQ== 0\nIg== 1\nIw== 2\n", r"tiktoken.*tokenizer\.json"),
    ):
        (tmp_path / "tokenizer.model").write_bytes(content)
        with pytest.raises(Error, match=message):
            read_tokenizer(tmp_path / "tokenizer.model")


@pytest.mark.parametrize(
    ("settings", "lost"),
    [
        ({"model_type": "unigram", "vocab_size": 286, "hard_vocab_limit": False}, "not BPE"),
        ({"normalization_rule_name": "nfkc"}, "nfkc"),
    ],
)
def test_other_sentencepiece_models_run_but_do_not_convert(tmp_path, settings, lost):
    (tmp_path / "tokenizer.model").write_bytes(content := sentencepiece_model(**settings))
    tokenizer, text = read_tokenizer(tmp_path / "tokenizer.model"), "the ｂrown dogs"
    assert tokenizer.encode(text) == sentencepiece.SentencePieceProcessor(model_proto=content).encode(text)
    with pytest.raises(Error, match=lost):
        tokenizer.vocabulary()


def test_qwen_s_own_pipeline_is_recognised(tiny, notices):
    import transformers

    model = json.loads((tiny / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    theirs = transformers.Qwen2Tokenizer(model["vocab"], [tuple(merge) for merge in model["merges"]])
    assert HuggingFaceTokenizer(theirs.backend_tokenizer.to_str().encode()).vocabulary().split == "qwen2"
    assert "NFC" in notices.text
