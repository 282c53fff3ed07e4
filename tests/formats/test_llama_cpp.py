"""Against llama.cpp's own programs, where they are on the PATH."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import tokenizers
from support import AWKWARD, FAMILIES, PHI_4, YARN, build_hf_model, build_tuned_llama_2, edit_gguf, prose

import llamapy
from llamapy.formats.locate import open_checkpoint, open_tokenizer
from llamapy.quant.recipes import MIXES

pytestmark = pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="llama.cpp is not on the PATH")

TEXT = prose(1500).strip()


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr[-2000:]
    return (result.stdout + result.stderr).decode(errors="replace")


def their_perplexity(path, context):
    """From the log-probabilities that it saves, because it may exit before its last line is printed."""
    text, saved = path.with_suffix(".txt"), path.with_suffix(".saved")
    text.write_text(TEXT, encoding="utf-8")
    options = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "--kl-divergence-base", saved
    run("llama-perplexity", "-m", path, "-f", text, "-c", context, "--chunks", 4, *options)

    _, vocab_size, chunks = np.fromfile(saved, np.int32, 3, offset=8).tolist()
    tokens = np.fromfile(saved, np.int32, chunks * context, offset=20).reshape(chunks, context)
    row = [("step", np.float32), ("lowest", np.float32), ("steps", np.uint16, vocab_size + vocab_size % 2)]
    rows, targets = np.fromfile(saved, row, offset=20 + tokens.nbytes), tokens[:, context // 2 + 1 :].ravel()
    steps = rows["steps"][np.arange(len(rows)), targets]
    return np.exp(-np.mean(rows["lowest"] + rows["step"] * steps, dtype=float))


def their_tokens(path, text):
    path.with_suffix(".txt").write_bytes(text.encode())
    report = run(
        "llama-tokenize", "-m", path, "-f", path.with_suffix(".txt"), "--ids", "--no-escape", "--log-disable"
    )
    return json.loads(report.splitlines()[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_it_agrees_on_the_files_that_we_write(tmp_path, family):
    settings = FAMILIES[family] | ({"rope_parameters": YARN} if family == "gpt-oss" else {})  # it truncates
    llamapy.export(build_hf_model(tmp_path, **settings), tmp_path / "m.gguf")
    ignores_the_window = settings.get("sliding_window") and not family.startswith(("gemma", "gpt-oss"))
    context = 64 if ignores_the_window else 256
    ours = llamapy.load(tmp_path / "m.gguf").perplexity(TEXT, context, 4).perplexity
    assert ours == pytest.approx(their_perplexity(tmp_path / "m.gguf", context), rel=1e-4)


def test_it_agrees_on_longrope_s_long_table(tmp_path):
    llamapy.export(
        build_hf_model(tmp_path, **PHI_4, original_max_position_embeddings=100), tmp_path / "m.gguf"
    )
    ours = llamapy.load(tmp_path / "m.gguf", context=256).perplexity(TEXT, 256, 4).perplexity
    assert ours == pytest.approx(their_perplexity(tmp_path / "m.gguf", 256), rel=1e-4)


def test_we_agree_on_the_mxfp4_that_it_makes(tmp_path):
    settings = FAMILIES["gpt-oss"] | {"hidden_size": 96, "intermediate_size": 64, "head_dim": 32}
    settings |= {"rope_parameters": YARN, "initializer_range": 0.1}
    llamapy.export(build_hf_model(tmp_path, **settings), tmp_path / "f32.gguf")
    run("llama-quantize", tmp_path / "f32.gguf", tmp_path / "m.gguf", "MXFP4_MOE")
    model = llamapy.load(tmp_path / "m.gguf")
    assert model.weights.layers[0].expert_w1.format.name == "mxfp4"
    ours = model.perplexity(TEXT, 128, 4).perplexity
    assert ours == pytest.approx(their_perplexity(tmp_path / "m.gguf", 128), rel=0.01)


def test_it_reads_a_fine_tune_s_chat_prompt_as_the_source_does(tmp_path):
    folder, text = build_tuned_llama_2(tmp_path / "m", "first"), "<|turn|>the zyx dog<|turn|>over"
    (folder / "chat_template.jinja").write_text(text)
    llamapy.export(folder, tmp_path / "m.gguf")
    source = open_tokenizer(folder)
    assert their_tokens(tmp_path / "m.gguf", text) == source.encode(text, bos=source.adds_bos)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "q8_0", "q4_0", *MIXES])
def test_it_agrees_on_each_of_our_dtypes(tmp_path, wide_gguf, dtype):
    llamapy.export(wide_gguf, tmp_path / "m.gguf", dtype)
    ours = llamapy.load(tmp_path / "m.gguf").perplexity(TEXT, 128, 4).perplexity
    assert ours == pytest.approx(their_perplexity(tmp_path / "m.gguf", 128), rel=0.01)


@pytest.mark.parametrize("dtype", MIXES)
@pytest.mark.parametrize("width", [256, 96])
def test_our_mixes_have_its_types_and_err_no_more(tmp_path, dtype, width):
    sizes = {"hidden_size": width, "intermediate_size": 256, "num_attention_heads": 8, "num_hidden_layers": 8}
    source, ours, theirs = (tmp_path / f"{name}.gguf" for name in ("source", "ours", "theirs"))
    llamapy.export(build_hf_model(tmp_path, **sizes, num_key_value_heads=2), source)
    llamapy.export(source, ours, dtype)
    run("llama-quantize", source, theirs, dtype)
    exact, *made = (open_checkpoint(path) for path in (source, ours, theirs))
    assert made[0].metadata["general"] == made[1].metadata["general"]
    assert [x.format for x in made[0].tensors.values()] == [x.format for x in made[1].tensors.values()]
    errors = [
        sum(np.square(m.tensors[n].array() - x.array()).sum() for n, x in exact.tensors.items()) for m in made
    ]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("dtype", ["q4_0", "q4_k_m", "iq4_xs"])
def test_it_agrees_on_a_calibrated_file(tmp_path, wide_gguf, few_texts, dtype):
    llamapy.export(wide_gguf, tmp_path / "m.gguf", dtype, calibrate=True)
    ours = llamapy.load(tmp_path / "m.gguf").perplexity(TEXT, 128, 4).perplexity
    assert ours == pytest.approx(their_perplexity(tmp_path / "m.gguf", 128), rel=0.01)


@pytest.mark.parametrize(
    "recipe",
    ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K_M", "Q5_K_M", "Q6_K", "Q3_K_M", "IQ4_XS", "Q2_K", "IQ3_S"],
)
def test_we_agree_on_the_files_that_it_quantises(tmp_path, wide_gguf, recipe):
    run("llama-quantize", wide_gguf, tmp_path / "m.gguf", recipe)
    ours = llamapy.load(tmp_path / "m.gguf").perplexity(TEXT, 128, 4).perplexity
    assert ours == pytest.approx(their_perplexity(tmp_path / "m.gguf", 128), rel=0.01)


def test_we_open_the_files_that_it_splits(tmp_path, wide_gguf):
    run("llama-gguf-split", "--split-max-tensors", 8, wide_gguf, tmp_path / "m")
    model = llamapy.load(tmp_path / "m-00002-of-00003.gguf")
    assert (model.logits([1, 2, 3]) == llamapy.load(wide_gguf).logits([1, 2, 3])).all()


@pytest.fixture(scope="module")
def unsplit(tmp_path_factory):
    """A vocabulary whose merges cross every kind of word boundary, so that each split shows in the ids."""
    folder = build_hf_model(tmp_path_factory.mktemp("unsplit"), vocab_size=1500)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    lines = [prose(8, seed) for seed in range(3000)] + AWKWARD * 20
    tokenizer.train_from_iterator(lines, 1500, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    llamapy.export(folder, folder / "m.gguf")
    return folder / "m.gguf"


SPLITS = ["llama-bpe", "qwen2", "smollm", "gpt-2", "smaug-bpe", "tekken", "gpt-4o", "pixtral"]
SPLITS += ["deepseek-llm", "deepseek-coder", "deepseek-v3"]


@pytest.mark.parametrize("split", SPLITS)
def test_words_are_split_as_it_splits_them(tmp_path, unsplit, split):
    keys = {"tokenizer.ggml.pre": split, "tokenizer.ggml.add_bos_token": None}
    path = edit_gguf(unsplit, tmp_path / "m.gguf", keys)
    tokenizer = open_tokenizer(path)
    # Two patterns go by letter case, which llama.cpp knows only in ASCII. We keep the model's own.
    text = TEXT + " ".join(
        text for text in AWKWARD[:-1] if split not in ("tekken", "gpt-4o") or "Ａ" not in text
    )
    if split == "deepseek-llm":  # it keeps digits together, of which the real vocabulary merges none
        text = re.sub(r"(\d)(?=\d)", r"\1.", text)
    if split in ("deepseek-llm", "deepseek-coder"):  # it matches no white space by a range of characters
        text = text.replace("\u2028", "")
    assert tokenizer.encode(text, tokenizer.adds_bos) == their_tokens(path, text)
    assert tokenizer.vocabulary().split == split.replace("pixtral", "llama-bpe")


def test_a_sentencepiece_vocabulary_is_read_as_it_reads_it(tmp_path, wide_gguf):
    path, text = shutil.copy(wide_gguf, tmp_path / "m.gguf"), TEXT + "the</s>the▁dog ".join(AWKWARD[:-1])
    assert open_tokenizer(path).encode(text, bos=True) == their_tokens(path, text)
