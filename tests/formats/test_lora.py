"""LoRA adapters, as `peft` saves and runs them."""

import re
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from support import FAMILIES, TEMPLATE, build_hf_model, edit_json, mean_kl, random_tokens

import llamapy
from llamapy import Error
from llamapy.cli import main
from llamapy.formats.locate import open_checkpoint, open_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")

TOKENS = [3, 4, 5, 280, *random_tokens(20)]
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
QV, TABLES, EXPERTS = ["q_proj", "v_proj"], ["embed_tokens", "lm_head"], ["gate_up_proj", "down_proj"]
LAYER = "base_model.model.model.layers.0"


def tuned(model, folder, rows=None, size=0.1, **settings):
    """Saves an adapter in which all that can be trained has moved, and returns the model with it."""
    if not isinstance(model, torch.nn.Module):
        model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    torch.manual_seed(1)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"}
    model = peft.get_peft_model(model, peft.LoraConfig(**defaults | settings)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += size * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def logits(source, tokens=TOKENS, **options):
    return llamapy.load(source, **{"device": "numpy"} | options).logits(tokens)


def their_logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens])).logits[0].numpy()


def check_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def edit_weights(folder, edit):
    save_file(edit(load_file(folder / WEIGHTS)), folder / WEIGHTS)


@pytest.fixture(scope="module")
def original(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, their_logits(tuned(tiny, folder))


@pytest.fixture
def adapter(tmp_path, original):
    return shutil.copytree(original[0], tmp_path / "adapter")


@pytest.fixture
def expected(original):
    return original[1]


PATTERNS = {"rank_pattern": {"q_proj": 5, r"1\.mlp\..*": 2}, "alpha_pattern": {"^model.layers.0.*_proj": 11}}
CASES = {
    "patterns": ("llama", PATTERNS),
    "rslora": ("llama", PATTERNS | {"use_rslora": True}),
    "dora": ("llama", {"use_dora": True}),
    "mica": ("llama", {"init_lora_weights": "mica"}),
    "some layers": ("llama", {"target_modules": QV, "layers_to_transform": [1]}),
    "tables": ("llama", {"target_modules": TABLES}),
    "tables with dora": ("llama", {"target_modules": TABLES, "use_dora": True}),
    "saved modules": ("llama", {"target_modules": QV, "modules_to_save": [*TABLES, "norm", "k_proj"]}),
    "biases": ("qwen2", {"target_modules": QV, "bias": "all"}),
    "fused": ("phi4 mini", {"use_dora": True}),
    "norms that lack one": ("gemma3", {"target_modules": TABLES[:1], "modules_to_save": ["q_norm"]}),
    "gemma4": ("gemma4 e", {}),
    "mixtral": ("mixtral", {}),
    "qwen3 moe": ("qwen3 moe", {}),
    "granite moe": ("granite moe", {"target_parameters": [*EXPERTS, "router.weight"]}),
    "gemma4 moe": ("gemma4 moe", {"target_parameters": EXPERTS[:1]}),
    "gpt-oss": ("gpt-oss", {"target_parameters": EXPERTS, "rank_pattern": {"experts.down_proj": 2}}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_logits_are_peft_s(tmp_path, monkeypatch, case):
    monkeypatch.setattr("llamapy.formats.checkpoint.CHUNK_WEIGHTS", 1)
    family, settings = CASES[case]
    base = build_hf_model(tmp_path / "base", **FAMILIES[family])
    theirs = their_logits(tuned(base, tmp_path / "adapter", **settings))
    check_same(logits(tmp_path / "adapter"), theirs)
    assert np.abs(logits(base) - theirs).max() > 0.1


TIED = {
    "neither": ({}, True),
    "embedding": ({"target_modules": TABLES[:1]}, False),
    "classifier": ({"target_modules": TABLES[1:]}, False),
    "both": ({"target_modules": TABLES}, False),
    "both as one": ({"target_modules": TABLES[:1], "ensure_weight_tying": True}, True),
    "saved embedding": ({"modules_to_save": TABLES[:1]}, False),
    "saved classifier": ({"modules_to_save": TABLES[1:]}, False),
    "saved as one": ({"modules_to_save": TABLES[:1], "ensure_weight_tying": True}, True),
    "rows": ({"trainable_token_indices": [280, 3]}, True),
    "rows of each": ({"trainable_token_indices": {"embed_tokens": [3], "lm_head": [280, 4]}}, False),
}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return build_hf_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.mark.parametrize("rows", [None, 295, 310])
@pytest.mark.parametrize("case", TIED)
def test_tables_stay_tied_only_if_they_change_alike(tmp_path, tied, case, rows):
    settings, stays_tied = TIED[case]
    theirs = their_logits(tuned(tied, tmp_path, rows, **{"target_modules": QV} | settings))
    check_same(logits(tmp_path), theirs)
    assert open_checkpoint(tmp_path).config.tied_classifier == stays_tied


def test_an_adapter_brings_its_tokens_and_template(tmp_path, tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    tokenizer.add_tokens([f"word{i}" for i in range(20)])
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.chat_template, end = TEMPLATE.replace("</s>", "<|done|>"), tokenizer.eos_token_id
    reference = tuned(tiny, tmp_path / "a", len(tokenizer), trainable_token_indices=[end])
    tokenizer.save_pretrained(tmp_path / "a")
    messages = [{"role": "user", "content": "the word19"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert end in ids and end >= 300

    llamapy.export(tiny, tmp_path / "base.gguf")
    llamapy.export(tmp_path / "base.gguf", tmp_path / "m.gguf", lora=tmp_path / "a")
    bare = shutil.copytree(tiny, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    for source, lora in (tmp_path / "a", None), (tmp_path / "m.gguf", None), (bare, tmp_path / "a"):
        model = llamapy.load(source, lora=lora, device="numpy")
        assert model.chat_tokens(messages) == ids
        assert end in open_checkpoint(source, lora=lora).stop_ids
        check_same(model.logits(ids), their_logits(reference, ids))


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt-oss"])
@pytest.mark.parametrize("suffix", ["gguf", "bin"])
def test_a_base_in_another_format(tmp_path, family, suffix):
    base = build_hf_model(tmp_path / "base", **FAMILIES[family])
    theirs = their_logits(tuned(base, tmp_path / "a", target_parameters=EXPERTS * (family == "gpt-oss")))
    llamapy.export(base, tmp_path / f"base.{suffix}")
    check_same(logits(tmp_path / f"base.{suffix}", lora=tmp_path / "a", device="cpu"), theirs)


@pytest.mark.parametrize(("dtype", "merged"), [("q4_0", "q8_0"), ("q8_0", "f16")])
def test_a_small_update_survives_a_quantised_base(tmp_path, tiny, notices, dtype, merged):
    llamapy.export(tiny, base := tmp_path / "base.bin", dtype)
    llamapy.export(base, tmp_path / "decoded", "f32", format="hf")
    theirs = their_logits(tuned(tmp_path / "decoded", tmp_path / "a", size=0.03, target_modules=QV))
    llamapy.export(base, tmp_path / "m.bin", lora=tmp_path / "a")
    llamapy.export(base, tmp_path / "rounded.bin", dtype, lora=tmp_path / "a")
    tensors = open_checkpoint(tmp_path / "m.bin").tensors
    assert [tensors[f"layers.0.{name}"].format.name for name in ("wq", "wk")] == [merged, dtype]
    kept, rounded, none = (mean_kl(theirs, logits(tmp_path / f"{x}.bin")) for x in ("m", "rounded", "base"))
    assert kept < min(none, rounded) / 20
    assert "can undo the adapter" in notices.text


def test_a_dtype_is_made_from_the_exact_sum(tmp_path):
    base = build_hf_model(tmp_path / "base", "bfloat16")
    theirs = their_logits(tuned(base, tmp_path / "a"))
    assert {x.format.name for x in open_checkpoint(tmp_path / "a").tensors.values()} == {"bf16"}
    llamapy.export(tmp_path / "a", tmp_path / "m.bin", "f32")
    check_same(logits(tmp_path / "m.bin"), theirs)


def test_an_adapter_for_each_expert_as_with_transformers_4(tmp_path):
    base = build_hf_model(tmp_path / "base", **FAMILIES["mixtral"])
    model = tuned(base, tmp_path / "a", target_modules=[], target_parameters=EXPERTS[1:])

    def split(weights):
        for key, x in weights.items():
            for expert, part in enumerate(np.split(x, 5) if "_A" in key else (x[:, i::5] for i in range(5))):
                yield key.replace("mlp.experts", f"block_sparse_moe.experts.{expert}.w2"), part.copy()

    edit_weights(tmp_path / "a", lambda weights: dict(split(weights)))
    edit_json(tmp_path / "a" / CONFIG, target_parameters=None, target_modules=["w2"], peft_version=None)
    check_same(logits(tmp_path / "a"), their_logits(model))


def test_experts_as_older_versions_of_peft_saved_them(tmp_path):
    """They adapted each expert's transpose. This one is square, so that no shape tells."""
    base = build_hf_model(tmp_path / "base", **FAMILIES["mixtral"] | {"intermediate_size": 72})
    model = tuned(base, tmp_path / "a", target_modules=[], target_parameters=EXPERTS[1:])
    weights = load_file(tmp_path / "a" / WEIGHTS)
    for a, b in [(key, key.replace("_A", "_B")) for key in weights if "_A" in key]:
        by_expert = weights[a].reshape(5, 3, 72), weights[b].reshape(72, 3, 5)
        weights[b], weights[a] = by_expert[0].T.reshape(72, 15), by_expert[1].T.reshape(15, 72)
    save_file(weights, tmp_path / "a" / WEIGHTS)
    edit_json(tmp_path / "a" / CONFIG, peft_version="0.18.1")
    check_same(logits(tmp_path / "a"), their_logits(model))


def test_an_adapter_of_a_model_that_also_takes_images(tmp_path, notices):
    text = transformers.AutoConfig.from_pretrained(
        base := build_hf_model(tmp_path / "m", **FAMILIES["gemma3"])
    )
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text.to_dict(), vision_config=vision)
    config.text_config.final_logit_softcapping = None
    (model := transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(base)
    theirs = their_logits(tuned(model, tmp_path / "a", target_modules=QV))
    check_same(logits(base, lora=tmp_path / "a"), theirs)
    assert "merges its text part alone" in notices.text


def test_any_of_its_files_stands_for_an_adapter(tiny, adapter, expected):
    shutil.copy(tiny / "config.json", adapter)
    (adapter / CONFIG).write_text((adapter / CONFIG).read_text(), encoding="utf-8-sig", newline="\r\n")
    for source in adapter, adapter / WEIGHTS, adapter / CONFIG:
        check_same(logits(source), expected)
    assert open_tokenizer(adapter).data == open_tokenizer(tiny).data


def test_a_pickled_adapter_is_read_with_restrictions(adapter, expected):
    weights = {key: torch.tensor(x) for key, x in load_file(adapter / WEIGHTS).items()}
    (adapter / WEIGHTS).unlink()
    torch.save(weights, adapter / "adapter_model.bin")
    check_same(logits(adapter), expected)
    torch.save({"a": print}, adapter / "adapter_model.bin")
    with pytest.raises(Error, match="could run code"):
        llamapy.load(adapter)


def test_one_adapter_on_top_of_another(tmp_path, tiny, adapter):
    first = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(tiny), adapter)
    theirs = their_logits(tuned(first.merge_and_unload(), tmp_path / "second", use_dora=True))
    check_same(logits(adapter, lora=tmp_path / "second"), theirs)


def test_the_commands_take_it_and_import_no_torch(tmp_path, tiny, adapter, expected, capsys):
    assert main(["info", str(tiny), "--lora", str(adapter)]) == 0
    assert "with a LoRA adapter" in capsys.readouterr().out
    script = "import sys, llamapy.cli; sys.exit(llamapy.cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    arguments = "export", tiny, tmp_path / "m.gguf", "--lora", adapter
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, timeout=300)
    check_same(logits(tmp_path / "m.gguf"), expected)


def test_merging_takes_a_few_rows_at_a_time(tmp_path, monkeypatch):
    base = build_hf_model(tmp_path / "base", intermediate_size=20000, num_hidden_layers=1)
    tuned(base, tmp_path / "a", use_dora=True)
    monkeypatch.setattr("llamapy.formats.checkpoint.CHUNK_WEIGHTS", 1 << 14)
    tracemalloc.start()
    tensor = open_checkpoint(tmp_path / "a").tensors["layers.0.w1"]
    tracemalloc.reset_peak()  # reading a file of settings reserves more than it touches
    total = sum(tensor.read(*rows).size for rows in tensor.chunks())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < total / 3


def test_a_session_belongs_to_its_adapter(tmp_path, tiny, adapter):
    plain, merged = llamapy.load(tiny), llamapy.load(adapter)
    for saver, other, path in (plain, merged, tmp_path / "plain"), (merged, plain, tmp_path / "merged"):
        saver.save_session(path, TOKENS)
        with pytest.raises(Error, match="of another model"):
            other.load_session(path)
    assert llamapy.load(tiny, lora=adapter).load_session(tmp_path / "merged").tokens == TOKENS


def test_an_export_never_replaces_its_files(tiny, adapter):
    shutil.copy(tiny / "tokenizer.json", adapter)
    (adapter / "adapter_model.bin").write_bytes(b"an older copy")
    before = {file: file.read_bytes() for file in adapter.iterdir()}
    for name in WEIGHTS, CONFIG, "tokenizer.json", "adapter_model.bin":
        with pytest.raises(Error, match=r"is the source|never replaces"):
            llamapy.export(tiny, adapter / name, lora=adapter, tokenizer=tiny, force=True)
    with pytest.raises(Error, match="choose a new folder"):
        llamapy.export(adapter, adapter, format="hf", force=True)
    assert {file: file.read_bytes() for file in adapter.iterdir()} == before
    llamapy.export(adapter, adapter / "m.gguf")
    assert "adapter" in open_checkpoint(adapter).kind


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, "'IA3' is not supported"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"lora_bias": True}, "lora_bias"),
        ({"use_dora": True}, "not those of DoRA"),
        ({"r": 4}, "but rank 4 makes it"),
        ({"r": 0}, "a rank is 0"),
        ({"lora_alpha": "16"}, "an alpha is '16'"),
        ({"rank_pattern": [1]}, "makes no sense"),
        ({"alpha_pattern": {"(": 1}}, "cannot be matched"),
        ({"alpha_pattern": {"(.*.*)*x": 1}}, "cannot be matched: it takes over"),
        ({"base_model_name_or_path": None}, "base model: none is named.*--lora"),
        ({"base_model_name_or_path": "a\0"}, "is no name of one"),
        ({"base_model_name_or_path": "/no/such"}, "base model: /no/such: No such file.*--lora"),
        ({"base_model_name_or_path": "a/b-unsloth-bnb-4bit"}, "bitsandbytes.* likely a/b;.*--lora"),
    ],
)
def test_settings_are_refused_by_name(adapter, monkeypatch, settings, cause):
    monkeypatch.setattr("llamapy.system.isolation.MAX_SECONDS", 0.5)
    edit_json(adapter / CONFIG, **settings)
    with pytest.raises(Error, match=cause):
        llamapy.load(adapter)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("base_model.model.score.weight", np.ones((2, 72)), "'score.weight' has no place"),
        (f"{LAYER}.mlp.up_proj.lora_B.weight", None, "not those of LoRA"),
        (
            f"{LAYER}.mlp.up_proj.lora_B.weight",
            np.ones((171, 3)),
            "the model that the adapter was trained on",
        ),
        (f"{LAYER}.mlp.up_proj.lora_B.weight", np.full((172, 3), np.nan), "NaN"),
        (f"{LAYER}.mlp.up_proj.lora_B.weight", np.ones(0), "not gathered"),
        (f"{LAYER}.self_attn.q_proj.weight", np.ones((60, 72)), "(60, 72), but (72, 72)"),
        ("base_model.model.lm_head.weight", np.ones((310, 72)), "300 tokens and the classifier 310"),
        ("base_model.model.lm_head.token_adapter.trainable_tokens_delta", np.ones((1, 72)), "does not fit"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(adapter, key, value, cause):
    weights = load_file(adapter / WEIGHTS) | {key: value}
    save_file({name: x.astype(np.float32) for name, x in weights.items() if x is not None}, adapter / WEIGHTS)
    with pytest.raises(Error, match=f"{WEIGHTS}: .*{re.escape(cause)}"):
        llamapy.load(adapter)


def test_what_is_no_adapter_or_no_base(tiny, tiny_gguf, adapter):
    for lora, cause in (tiny, "no adapter_config"), (tiny_gguf, "in GGUF"), (tiny / "none", "No such file"):
        with pytest.raises(Error, match=cause):
            llamapy.load(tiny, lora=lora)
    edit_json(adapter / CONFIG, base_model_name_or_path=str(adapter))
    with pytest.raises(Error, match="is an adapter too"):
        llamapy.load(adapter)
    (adapter / WEIGHTS).unlink()
    with pytest.raises(Error, match=f"no {WEIGHTS}"):
        llamapy.load(adapter)
