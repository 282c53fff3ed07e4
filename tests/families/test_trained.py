"""Trained models of the later families, against `transformers`. They take 14 GB to download."""

import gc

import pytest
import torch
import transformers

import llamapy

MESSAGES = [{"role": "user", "content": "Explain in a few sentences why the sky is blue."}]


@pytest.mark.parametrize(
    "name",
    [
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "ibm-granite/granite-3.3-2b-instruct",
        "HuggingFaceTB/SmolLM3-3B",
    ],
)
def test_a_greedy_chat_equals_transformers(request, tmp_path, name):
    if not request.config.getoption("trained"):
        pytest.skip("large downloads; --trained runs it")
    path = tmp_path / "m.bin"
    request.addfinalizer(lambda: path.unlink(missing_ok=True))
    llamapy.export(name, path, "f32")
    with llamapy.load(path) as model:
        prompt, ours = model.chat_tokens(MESSAGES), model.chat(MESSAGES, 50, temperature=0).tokens
    del model
    gc.collect()

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    assert prompt == inputs["input_ids"][0].tolist()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = theirs.generate(**inputs, max_new_tokens=50, do_sample=False, use_cache=True)[0, len(prompt) :]
    assert (len(ours), ours) == (50, tokens.tolist())
