"""`model.trace`: the same numbers as a real step, and as `transformers`."""

import gc
import threading

import numpy as np
import pytest
import torch
import transformers
from support import FAMILIES, build_hf_model, check_pages, random_tokens

import llamapy


@pytest.mark.parametrize("quantize", [None, "q8_0", "q4_0"])
@pytest.mark.parametrize("length", [1, 33, 300])
def test_tracing_changes_no_logit(tiny, quantize, length):
    model, tokens = llamapy.load(tiny, quantize=quantize, threads=2), random_tokens(length)
    before = model.logits(tokens)
    *_, (node, traced) = model.trace(tokens)
    assert node.name == "classifier"
    np.testing.assert_array_equal(traced, before)
    np.testing.assert_array_equal(model.logits(tokens), before)


def test_nor_on_any_instruction_set(instruction_set, tiny_window):
    model, tokens = llamapy.load(tiny_window), random_tokens(100)
    *_, (_, traced) = model.trace(tokens)
    np.testing.assert_array_equal(traced, model.logits(tokens))


def test_nor_of_a_trained_model(smollm):
    model = llamapy.load(smollm)
    trace = model.trace("The capital of France is")
    *_, (_, traced) = trace
    np.testing.assert_array_equal(traced, model.logits(trace.tokens))


@pytest.mark.parametrize("family", ["llama tied", "yarn", "mistral", "qwen2", "qwen3"])
def test_nodes_attention_and_predictions_match_transformers(tmp_path, family):
    folder, tokens = build_hf_model(tmp_path, **FAMILIES[family]), random_tokens(90)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    parts = {
        "attention_norm": "input_layernorm",
        "wv": "self_attn.v_proj",
        "wo": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "w1": "mlp.gate_proj",
        "w3": "mlp.up_proj",
        "w2": "mlp.down_proj",
        "add_w2": "",
    }
    expected = {}
    for index, layer in enumerate(theirs.model.layers):
        for name, part in parts.items():
            layer.get_submodule(part).register_forward_hook(
                lambda _, __, out, name=f"layers.{index}.{name}": expected.update({name: out[0]})
            )
    model = llamapy.load(folder)
    trace, names = model.trace(tokens), []
    with torch.no_grad():
        attentions = list(theirs(torch.tensor([tokens]), output_attentions=True).attentions)
        for node, values in trace:
            names.append(node.name)
            if node.operation == "attention":
                np.testing.assert_allclose(trace.attention_weights(), attentions.pop(0)[0], atol=1e-4)
            if node.name in expected:
                np.testing.assert_allclose(values, expected[node.name], atol=1e-3)
            if node.name.endswith("add_w2"):
                logits = theirs.lm_head(theirs.model.norm(expected[node.name]))
                np.testing.assert_allclose(trace.predict(values), logits, atol=1e-3)
    assert not attentions
    assert len(set(names)) == len(names) and set(expected) < set(names)
    np.testing.assert_array_equal(values, model.logits(tokens))


def test_a_trace_is_lazy_and_its_arrays_are_the_callers(tiny, monkeypatch):
    model = llamapy.load(tiny)
    monkeypatch.setattr("llamapy.engine.runner.record_graph", None)  # the graph is not recorded again
    kept = list(model.trace("the fox"))
    trace, runs = model.trace("the fox"), []
    run = trace._stepper.run
    trace._stepper.run = lambda index: (runs.append(index), run(index))
    for index, (node, values) in enumerate(trace):
        assert runs == list(range(index + 1))
        assert values.shape == (len(trace.tokens), node.output.width)
        np.testing.assert_array_equal(values, kept[index][1])
        values[...] = np.nan
        if index == 5:
            assert len(trace.timings()) == len(kept)
    assert next(trace, None) is None


def test_a_trace_leaves_running_requests_and_the_cache_alone(tiny):
    model, options = llamapy.load(tiny), {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
    expected = llamapy.load(tiny).generate("the fox", **options)
    stream = model.stream("the fox", **options)
    for _ in model.trace(random_tokens(70)):
        next(stream, "")
    assert stream.result() == expected
    assert model.generate(random_tokens(70), max_tokens=1).cached_tokens == 0
    check_pages(model)


def test_dropping_a_trace_ends_its_threads(tiny):
    model = llamapy.load(tiny, threads=3)
    gc.collect()
    before = threading.active_count()
    trace = model.trace("the fox")
    trace.predict(next(trace)[1])
    assert threading.active_count() > before
    del trace
    assert threading.active_count() == before


def test_mistakes_are_refused_before_any_kernel_runs(tiny):
    model = llamapy.load(tiny, context=20)
    for prompt, cause in ([300], "out of range"), ([], "no tokens"), ([1] * 21, "context holds"):
        with pytest.raises(llamapy.Error, match=cause):
            model.trace(prompt)
    trace = model.trace([1, 2])
    with pytest.raises(llamapy.Error, match="not come to an attention"):
        trace.attention_weights()
    with pytest.raises(llamapy.Error, match=r"shape \(2, 72\)"):
        trace.predict(np.zeros((3, 72)))
    model.close()
    with pytest.raises(llamapy.Error, match="closed"):
        model.trace([1])
