"""GGUF files that others wrote: real ones, and variations made with the `gguf` package."""

import json
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support import AWKWARD, edit_gguf, llamapy_command, mean_kl, random_blocks, random_tokens

import llamapy
from llamapy import Error
from llamapy.formats.gguf import header
from llamapy.formats.locate import open_checkpoint, open_tokenizer
from llamapy.quant.formats import FORMATS
from llamapy.tokenizer import HuggingFaceTokenizer

TOKENS = random_tokens(40)
KEY = "tokenizer.ggml."


def with_random_blocks(source, output, names, widened=False):
    """The matrices take turns with the types. `widened` gives the same weights in f32."""

    def replace(tensors):
        for index, name in enumerate(name for name in tensors if tensors[name][0].ndim == 2):
            kind = Type[names[index % len(names)].upper()]
            blocks = random_blocks(kind.name.lower(), *tensors[name][0].shape, size=0.1)
            tensors[name] = (gguf.dequantize(blocks, kind), Type.F32) if widened else (blocks, kind)
        return tensors

    return edit_gguf(source, output, tensors=replace)


def contents(path):
    return {
        tensor.name: (tensor.tensor_type, tensor.data.tobytes()) for tensor in gguf.GGUFReader(path).tensors
    }


def test_stories260k_tells_the_greedy_story(data):
    cases = json.loads((data / "stories260K-expected.json").read_text(encoding="utf-8"))
    case = next(case for case in cases if case["args"][:2] == ["-t", "0"] and "-i" not in case["args"])
    assert llamapy_command(data / "stories260K.gguf", *case["args"]).stdout == case["stdout"].encode()
    assert llamapy.load(data / "stories260K.gguf").config.tied_classifier


@pytest.mark.parametrize("name", ["llama-spm", "deepseek-llm", "deepseek-coder"])
def test_llama_cpp_s_tokenizer_cases(data, name):
    path = data / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [
        list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()
    ]
    tokenizer = open_tokenizer(path)
    assert len(texts) > 40
    assert [tokenizer.encode(text) for text in texts] == expected
    assert [tokenizer.decode(tokens) for tokens in expected] == texts
    assert tokenizer.vocabulary().split == (None if name == "llama-spm" else name)


def test_llama_2_s_vocabulary_is_a_tokenizer_and_no_model(data):
    path = data / "ggml-vocab-llama-spm.gguf"
    assert open_tokenizer(path).encode("This is 🦙.cpp", bos=True) == [
        1,
        910,
        338,
        29871,
        243,
        162,
        169,
        156,
        29889,
        8223,
    ]
    with pytest.raises(Error, match=r"only a vocabulary.*-z"):
        llamapy.load(path)


def test_smollm_s_tokenizer_and_template_survive(tmp_path, smollm, data):
    llamapy.export(smollm, tmp_path / "m.gguf", "q4_0")
    ours, original = open_checkpoint(tmp_path / "m.gguf"), open_checkpoint(smollm)
    assert header.read(tmp_path / "m.gguf").keys[KEY + "pre"] == "smollm"
    assert ours.metadata.pop("general")["size_label"] == "135M"
    assert (ours.metadata, ours.stop_ids, ours.config) == (
        original.metadata,
        original.stop_ids,
        original.config,
    )
    for text in [*AWKWARD, (data / "wiki.test.raw").read_text(encoding="utf-8")[:200_000]]:
        assert ours.tokenizer.encode(text) == original.tokenizer.encode(text)


def test_the_header_is_read_as_the_package_reads_it(tiny_gguf):
    ours, theirs = header.read(tiny_gguf), gguf.GGUFReader(tiny_gguf)
    assert ours.keys == {
        k: field.contents() for k, field in theirs.fields.items() if not k.startswith("GGUF.")
    }
    assert ours.tensors == [(t.name, t.data.shape, t.tensor_type, t.data_offset) for t in theirs.tensors]


def test_every_type_that_the_package_decodes_has_a_format_of_its_size():
    decodable = set(gguf.quants._type_traits) | {Type.F32, Type.F16}
    assert {Type(format.number).name.lower(): format for format in FORMATS.values()} == FORMATS
    assert {Type(format.number) for format in FORMATS.values()} == decodable
    for format in FORMATS.values():
        columns, size = gguf.GGML_QUANT_SIZES[Type(format.number)]
        assert format.nbytes((32, 256)) == 32 * 256 // columns * size


@pytest.mark.parametrize("half", [0, 1])
def test_every_tensor_has_the_kernel_of_its_own_type(tmp_path, wide_gguf, half):
    names = [name for name, format in FORMATS.items() if format.quantized][half::2]
    mixed = with_random_blocks(wide_gguf, tmp_path / "mixed.gguf", names)
    model, floats = (
        llamapy.load(mixed),
        llamapy.load(with_random_blocks(wide_gguf, tmp_path / "f32.gguf", names, True)),
    )
    used = {
        weight.format.name
        for layer in model.weights.layers
        for weight in vars(layer).values()
        if hasattr(weight, "format")
    }
    assert used == set(names)
    logits = model.logits(TOKENS)
    assert mean_kl(floats.logits(TOKENS), logits) < 1e-3

    llamapy.export(mixed, tmp_path / "m.bin")
    llamapy.export(tmp_path / "m.bin", tmp_path / "back.gguf")
    assert contents(tmp_path / "back.gguf") == contents(mixed)
    np.testing.assert_array_equal(llamapy.load(tmp_path / "m.bin", threads=3).logits(TOKENS), logits)
    llamapy.export(tmp_path / "m.bin", tmp_path / "hf", format="hf")
    llamapy.export(tmp_path / "hf", tmp_path / "wide.bin", "f32")  # mxfp4 is bf16 there
    np.testing.assert_array_equal(llamapy.load(tmp_path / "wide.bin").logits(TOKENS), floats.logits(TOKENS))


def test_a_session_of_the_same_weights_in_f16_opens(tmp_path, wide_gguf):
    """Released versions ran these types in f16."""
    names, session = ["q2_k", "iq4_nl", "mxfp4", "iq3_xxs"], tmp_path / "chat.kv"
    path = with_random_blocks(wide_gguf, tmp_path / "m.gguf", names)
    llamapy.export(path, tmp_path / "f16.bin", "f16")
    earlier, model = llamapy.load(tmp_path / "f16.bin"), llamapy.load(path)
    earlier.save_session(session, TOKENS)
    assert model.load_session(session).tokens == TOKENS
    assert model.generate([*TOKENS, 5], 1).cached_tokens == len(TOKENS)
    model.save_session(session, TOKENS)
    assert model.fingerprint.encode() in session.read_bytes()
    with pytest.raises(Error, match="another model"):
        llamapy.load(with_random_blocks(wide_gguf, tmp_path / "other.gguf", names[::-1])).load_session(
            session
        )


def test_rows_that_fit_no_block_are_written_wider(tmp_path, tiny, notices):
    llamapy.export(tiny, tmp_path / "m.gguf", "q8_0")
    assert {kind for kind, _ in contents(tmp_path / "m.gguf").values()} == {Type.F16, Type.F32}
    assert "q8_0 weights that do not fit the gguf format are widened to f16" in notices.text


def test_any_shard_finds_the_rest(tmp_path, tiny_gguf):
    edit_gguf(tiny_gguf, tmp_path / "m.gguf", split_max_tensors=8, small_first_shard=True)
    shards = sorted(tmp_path.glob("m-*"))
    assert len(shards) == 4
    for name in [*shards, tmp_path]:
        np.testing.assert_array_equal(
            llamapy.load(name).logits(TOKENS), llamapy.load(tiny_gguf).logits(TOKENS)
        )
        assert open_tokenizer(name).vocab_size == open_tokenizer(tiny_gguf).vocab_size
    shards[2].write_bytes(shards[2].read_bytes()[:-100])
    with pytest.raises(Error, match=f"{shards[2].name}: the file is truncated: it has"):
        llamapy.load(shards[0])
    shards[2].unlink()
    with pytest.raises(Error, match=f"{shards[2].name} not found"):
        llamapy.load(shards[3])
    with pytest.raises(Error, match="one of 4 shards"):
        llamapy.load(shards[0].rename(tmp_path / "renamed.gguf"))


def test_a_tensor_past_4_gib(tmp_path, tiny_gguf):
    content, entries = tiny_gguf.read_bytes(), header.read(tiny_gguf).tensors
    start, last = entries[0].offset, entries[-1].offset
    with (tmp_path / "sparse.gguf").open("wb") as file:
        old, new = (struct.pack("<IQ", 0, last - start + shift) for shift in (0, 5 << 30))
        file.write(content[:start].replace(old, new) + content[start:last])
        file.seek(last + (5 << 30))
        file.write(content[last:])
    np.testing.assert_array_equal(
        llamapy.load(file.name).logits(TOKENS), llamapy.load(tiny_gguf).logits(TOKENS)
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "gemma2"}, "architecture 'gemma2' is not supported"),
        ({"general.architecture": "clip"}, "no language model.*clip"),
        ({"general.type": "adapter"}, "adapter"),
        ({"llama.expert_used_count": 8}, "expert_used_count 8"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope"),
        ({"llama.rope.dimension_count": 6}, "dimension_count 6"),
        ({"llama.logit_scale": 2.0}, "'logit_scale' is not supported"),
        ({"llama.block_count": None}, "block_count is missing"),
        (
            {"llama.feed_forward_length": 64},
            r"ffn_gate\.weight is \(172, 72\), but the config makes it \(64, 72\)",
        ),
        ({KEY + "pre": None}, "pre is None.*-z"),
        ({KEY + "pre": "chameleon"}, "pre is 'chameleon'.*-z"),
        ({KEY + "model": "bert"}, "'bert' is not supported.*-z"),
        ({KEY + "merges": None}, "merges is missing.*-z"),
        (
            {KEY + "model": "llama", KEY + "scores": [-1000.0] * 300, KEY + "merges": None},
            "scores are all equal.*-z",
        ),
    ],
)
def test_what_we_cannot_follow_is_refused(tmp_path, tiny, tiny_gguf, keys, message):
    path = edit_gguf(tiny_gguf, tmp_path / "m.gguf", keys)
    with pytest.raises(Error, match=message):
        llamapy.load(path)
    if "-z" in message:
        assert llamapy.load(path, tiny / "tokenizer.json").tokenizer.eos_id == 1
        assert open_tokenizer(path, tiny / "tokenizer.json").eos_id == 1


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        (
            "output.weight",
            (np.ones((300, 72), np.int8), Type.I8),
            r"'output\.weight' is I8; F32, .*Q6_K.* are supported",
        ),
        ("blk.0.attn_output.bias", (np.ones(72, np.float32), Type.F32), r"attn_output\.bias' has no place"),
        ("rope_freqs.weight", (np.zeros(6, np.float32), Type.F32), "RoPE divisors"),
    ],
)
def test_a_tensor_that_we_cannot_use_is_named(tmp_path, tiny_gguf, name, data, message):
    with pytest.raises(Error, match=message):
        llamapy.load(
            edit_gguf(tiny_gguf, tmp_path / "m.gguf", tensors=lambda tensors: tensors | {name: data})
        )


def test_keys_as_other_writers_leave_them(tmp_path, tiny, tiny_gguf):
    keys = {
        "llamapy.stop_ids": None,
        KEY + "eos_token_id": 2**32 - 1,
        KEY + "eot_token_id": 7,
        "llama.rope.scale_linear": 2.0,
    }
    source = open_checkpoint(edit_gguf(tiny_gguf, tmp_path / "m.gguf", keys))
    assert (source.tokenizer.eos_id, source.stop_ids) == (None, [1, 7])  # 1 is spelled </s>
    assert (source.config.rope_scaling.kind, source.config.rope_scaling.factor) == ("linear", 2)
    assert source.tokenizer.vocab_size == open_tokenizer(tiny).vocab_size < source.config.vocab_size


def test_phi_3_s_special_tokens_swallow_white_space(data):
    """The ids are those of `llama-tokenize`."""
    tokenizer, text = open_tokenizer(data / "ggml-vocab-phi-3.gguf"), "<|user|>\nHi<|end|>\n<|assistant|>\n"
    for one in tokenizer, type(tokenizer)(tokenizer.data), HuggingFaceTokenizer.of(tokenizer.vocabulary()):
        assert one.encode(text) == [32010, 6324, 32007, 32001]
    assert 32007 in tokenizer.end_ids()
