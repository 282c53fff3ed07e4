"""The ways in which `transformers` saves a tokenizer, and checkpoints that were saved without one."""

import json
import shutil
from base64 import b64encode

import pytest
import tokenizers
import transformers
from support import AWKWARD, TEMPLATE, build_hf_model, edit_json, prose
from transformers.integrations.mistral.tokenizer import MistralConverter

import llamapy
from llamapy import Error
from llamapy.formats.locate import open_checkpoint, open_tokenizer
from llamapy.tokenizer.splits import SPLITS

TEXTS = [prose(200), *AWKWARD, "a <|turn|> b<|endoftext|> zyx  the<s>[INST]dog<SPECIAL_5>"]
MESSAGES = [{"role": "user", "content": "the dog"}]


@pytest.fixture(scope="module")
def trained():
    """Its merges cross every kind of word boundary, so that a wrong split shows in the ids."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    lines = [prose(8, seed) for seed in range(300)]
    tokenizer.train_from_iterator(lines, 500, special_tokens=["<|endoftext|>"], show_progress=False)
    return tokenizer


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = build_hf_model(tmp_path_factory.mktemp("weights"), vocab_size=512, eos_token_id=0)
    (folder / "tokenizer.json").unlink()
    return folder


@pytest.fixture
def folder(tmp_path, weights):
    return shutil.copytree(weights, tmp_path / "m")


def check_same(tokenizer, reference, texts=TEXTS):
    for text in texts:
        assert tokenizer.encode(text, tokenizer.adds_bos) == (ids := reference.encode(text))
        assert tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True)
    assert tokenizer.eos_id == reference.eos_token_id


ADDED = {500: {"content": "<|turn|>", "special": True}, 501: {"content": "zyx", "special": False}}


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer"])
@pytest.mark.parametrize("older", [False, True])
def test_vocab_and_merges(tmp_path, folder, trained, kind, older):
    trained.save_model(str(folder))
    edit_json(folder / "tokenizer_config.json", tokenizer_class=kind)
    if older:
        edit_json(folder / "added_tokens.json", **{x["content"]: token for token, x in ADDED.items()})
        edit_json(folder / "special_tokens_map.json", eos_token={"content": "<|turn|>"})
    else:
        edit_json(folder / "tokenizer_config.json", added_tokens_decoder=ADDED, eos_token="<|turn|>")
    reference = getattr(transformers, kind).from_pretrained(folder)
    for file in folder / "merges.txt", folder / "vocab.json":
        file.write_text(file.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    llamapy.export(folder, tmp_path / "m.bin")
    llamapy.export(folder, tmp_path / "m.gguf")
    check_same(open_tokenizer(folder), reference)
    check_same(open_tokenizer(tmp_path / "m.bin"), reference)
    check_same(open_tokenizer(tmp_path / "m.gguf"), reference, [TEXTS[0], TEXTS[-1]])  # it has no NFC


def test_vocab_and_merges_that_do_not_say_enough(folder, trained):
    trained.save_model(str(folder))
    with pytest.raises(Error, match="neither GPT2Tokenizer nor Qwen2Tokenizer"):
        llamapy.load(folder)
    edit_json(folder / "vocab.json", more=900)
    with pytest.raises(Error, match=r"vocab\.json: its ids are not"):
        llamapy.load(folder)
    (folder / "merges.txt").unlink()
    with pytest.raises(Error, match=r"no merges\.txt"):
        llamapy.load(folder)


def test_tokens_that_only_the_settings_add_to_tokenizer_json(folder, trained):
    trained.save(str(folder / "tokenizer.json"))
    added = ADDED | {501: ADDED[501] | {"lstrip": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, eos_token="<|turn|>")
    check_same(
        open_checkpoint(folder).tokenizer, transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    )


def test_tokenizer_model_without_a_leading_space(tmp_path, llama_2):
    folder = shutil.copytree(llama_2, tmp_path / "m")
    edit_json(folder / "tokenizer_config.json", add_prefix_space=False, add_bos_token=True)
    check_same(open_tokenizer(folder), transformers.LlamaTokenizer.from_pretrained(folder), ["the dog", " a"])


def test_tekken_json(tmp_path, folder, trained):
    trained.save(str(tmp_path / "tokenizer.json"))
    pieces = list(map(open_tokenizer(tmp_path / "tokenizer.json").piece, range(1, 500)))
    content = {
        "config": {"pattern": SPLITS["tekken"].patterns[0], "default_vocab_size": 490},
        "vocab": [{"rank": i, "token_bytes": b64encode(x).decode()} for i, x in enumerate(pieces)],
        "special_tokens": [
            {"rank": i, "token_str": x} for i, x in enumerate(["<unk>", "<s>", "</s>", "[INST]"])
        ],
    }
    content["config"]["default_num_special_tokens"] = 10
    (folder / "tekken.json").write_text(json.dumps(content))
    reference = MistralConverter(str(folder / "tekken.json")).converted()
    llamapy.export(folder, tmp_path / "m.gguf")
    for tokenizer in open_tokenizer(folder), open_tokenizer(tmp_path / "m.gguf"):
        assert (tokenizer.prefix, tokenizer.eos_id, tokenizer.vocab_size) == ([1], 2, 490)
        assert list(map(tokenizer.encode, TEXTS)) == [reference.encode(text).ids for text in TEXTS]


def test_the_base_model_s_folder_brings_its_tokenizer_and_template(tmp_path, folder, trained):
    (base := tmp_path / "base").mkdir()
    with pytest.raises(Error, match="give -z with the base model's folder"):
        llamapy.load(folder)
    with pytest.raises(Error, match=r"base: no tokenizer\.json"):
        llamapy.load(folder, base)
    trained.save_model(str(base))
    settings = {"added_tokens_decoder": ADDED, "eos_token": "<|turn|>", "chat_template": TEMPLATE}
    edit_json(base / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", **settings)
    edit_json(base / "generation_config.json", eos_token_id=[501])
    reference = transformers.AutoTokenizer.from_pretrained(base)
    ids = reference.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    llamapy.export(folder, tmp_path / "m.gguf", tokenizer=base)
    for source, given in (folder, base), (folder, base / "vocab.json"), (tmp_path / "m.gguf", None):
        assert llamapy.load(source, given).chat_tokens(MESSAGES) == ids
        assert open_checkpoint(source, given).stop_ids == [0, 500, 501]
    check_same(open_tokenizer(folder, base), reference)
    (folder / "chat_template.jinja").write_text("its own")
    assert open_checkpoint(folder, base).metadata["chat_template"] == "its own"
