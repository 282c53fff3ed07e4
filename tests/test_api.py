"""`load`, `generate`, `stream` and `logits`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import build_hf_model, random_tokens

import llamapy
from llamapy.backends.executor import Executor

SEEDED = {"max_tokens": 40, "seed": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tiny):
    with llamapy.load(tiny, threads=2) as model:
        yield model


def test_greedy_tokens_follow_the_logits(model):
    prompt = random_tokens(300)
    done = model.generate(prompt, max_tokens=20, temperature=0, ignore_eos=True)
    logits = model.logits(prompt + done.tokens)[299:-1, : model.tokenizer.vocab_size]
    assert (done.tokens, done.finish_reason) == (logits.argmax(axis=1).tolist(), "length")


def test_streamed_text_is_generated_text(model):
    done = model.generate("the fox", **SEEDED)
    assert "".join(model.stream("the fox", **SEEDED)) == done.text == model.tokenizer.decode(done.tokens)


def test_seeds(model):
    texts = [model.generate("a", 30, seed=seed, ignore_eos=True).text for seed in (0, 0, 1, None, None)]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


def test_a_batch_gives_each_prompt_its_own_answer(model):
    prompts = ["the dog", *(random_tokens(1 + 13 * i, seed=i) for i in range(45))]
    alone = [model.generate(prompt, **SEEDED) for prompt in prompts]
    assert model.generate(prompts, **SEEDED) == alone
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, **SEEDED), prompts)) == alone
    assert model.generate([]) == []


def test_two_streams_may_take_turns(model):
    streams, texts = [model.stream(prompt, **SEEDED) for prompt in "ab"], ["", ""]
    for turn in range(100):
        texts[turn % 2] += next(streams[turn % 2], "")
        model.logits([1, 2])
    assert texts == [model.generate(prompt, **SEEDED).text for prompt in "ab"]


def test_a_dropped_stream_frees_its_pages(model):
    next(model.stream(random_tokens(100), **SEEDED))
    assert model.cache.used_pages == 0


def test_stopping(model):
    done = model.generate("a", **SEEDED)
    stop = next(character for character in done.text[5:] if character.isascii())
    stopped = model.generate("a", stop=stop, **SEEDED)
    assert (stopped.text, stopped.finish_reason) == (done.text.partition(stop)[0], "stop")
    assert model.generate("a", max_tokens=0) == llamapy.Completion("", [], "length")

    endless = model.generate("a", None, 50, 1, seed=1, ignore_eos=True)
    ended = model.generate("a", None, 50, 1, seed=1)
    assert (ended.tokens, ended.finish_reason) == (endless.tokens[: endless.tokens.index(1)], "stop")
    assert max(endless.tokens) < model.tokenizer.vocab_size < model.config.vocab_size


@pytest.mark.parametrize(("length", "new"), [(1, 16), (15, 2), (16, 1)])
def test_the_end_of_the_context(tiny, length, new):
    done = llamapy.load(tiny, context=16).generate([5] * length, max_tokens=1024, ignore_eos=True)
    assert (len(done.tokens), done.finish_reason) == (new, "length")


def test_a_huge_context_takes_memory_only_as_it_is_used(tmp_path):
    model = llamapy.load(build_hf_model(tmp_path, max_position_embeddings=2**30))
    model.generate("a", **SEEDED)
    assert len(model.engine.cache.groups[0].ref_counts) == 2


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1, 300], {}, "token id 300 is out of range"),
        ([-1], {}, "token id -1 is out of range"),
        ([1.5], {}, "whole numbers"),
        (None, {}, "whole numbers"),
        (b"text", {}, "decode them"),
        ([[]], {}, "no tokens"),
        (["fine", [1] * 701], {}, "701 tokens, but the context holds 700"),
        pytest.param("x" * 10**7, {}, "10,000,000 characters", id="huge"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 2}, "top_p"),
        ("a", {"seed": "x"}, "seed"),
        ("a", {"stop": [""]}, "stop string"),
    ],
)
def test_bad_requests_are_refused_before_any_kernel_runs(model, monkeypatch, prompt, options, message):
    monkeypatch.delattr(Executor, "run")
    with pytest.raises(llamapy.Error, match=message):
        model.generate(prompt, **options)
    model.engine.step()  # nothing was left queued


def test_logits_check_their_tokens(model):
    assert model.logits(np.array([1, 2])).shape == (2, 300)
    assert model.logits([]).shape == (0, 300)
    for tokens in [300], [1] * 701:
        with pytest.raises(llamapy.Error):
            model.logits(tokens)


@pytest.mark.parametrize("option", [{"threads": 0}, {"context": 701}, {"context": 0}, {"quantize": "q3"}])
def test_bad_settings(tiny, option):
    with pytest.raises(llamapy.Error, match=next(iter(option))):
        llamapy.load(tiny, **option)


def test_closing_or_dropping_a_model_ends_its_threads(tiny, capfd):
    before = set(threading.enumerate())
    with llamapy.load(tiny, threads=3) as model:
        model.generate("a", 3)
        assert len(set(threading.enumerate()) - before) == 2
    llamapy.load(tiny, threads=3).generate("a", 3)
    assert set(threading.enumerate()) <= before
    with pytest.raises(llamapy.Error, match="closed"):
        model.generate("a")
    assert capfd.readouterr() == ("", "")
