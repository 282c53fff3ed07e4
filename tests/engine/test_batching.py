"""Requests side by side: each gets its own answer, and nothing is computed twice."""

import itertools
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import check_pages, load_with_pages, random_tokens, record_steps

import llamapy

# The log-probabilities make equal results mean equal bits.
SEEDED = {"max_tokens": 40, "seed": 3, "ignore_eos": True, "logprobs": 0}


def cold(model, prompt, **options):
    model.cache.clear()
    return model.generate(prompt, **options)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("source", ["tiny", "tiny_window", "tiny_mixed", "smollm"])
def test_the_same_tokens_alone_batched_reused_evicted_and_restored(request, tmp_path, source, temperature):
    quantize = "q8_0" if source == "smollm" else None
    model = load_with_pages(request.getfixturevalue(source), 40, quantize=quantize)
    options, prompt = SEEDED | {"temperature": temperature}, random_tokens(150)
    alone = model.generate(prompt, **options)

    again = model.generate(prompt, **options)
    assert (again, alone.cached_tokens, again.cached_tokens) == (alone, 0, 149)

    model.save_session(tmp_path / "s", prompt[:-1])
    others = [random_tokens(100 + i, seed=i + 1) for i in range(15)]
    model.generate(others, **options)
    evicted = model.generate(prompt, **options)
    assert (evicted, evicted.cached_tokens < 32) == (alone, True)

    assert cold(model, [*others[:8], prompt, *others[8:]], **options)[8] == alone

    model.cache.clear()
    model.load_session(tmp_path / "s")
    restored = model.generate(prompt, **options)
    assert (restored, restored.cached_tokens) == (alone, 149)


def test_a_prompt_that_is_a_prefix_of_the_last_gives_no_stale_logits(tiny):
    model, prompts = llamapy.load(tiny), [[5, 6, 7, 8], [5, 6], [5, 6], [5, 6, 7, 8]]
    expected = [cold(model, prompt, **SEEDED) for prompt in prompts]
    assert [model.generate(prompt, **SEEDED) for prompt in prompts] == expected


def test_a_common_prefix_is_computed_once_even_within_a_batch(tiny):
    model, prefix = llamapy.load(tiny), random_tokens(300)
    steps = record_steps(model)
    done = model.generate([[*prefix, i, i] for i in range(16)], 1, ignore_eos=True)
    assert sum(map(sum, steps)) == 300 + 16 * 2
    assert [one.cached_tokens for one in done] == [0] + [300] * 15


def test_a_long_prompt_is_read_in_chunks_beside_a_decode(tiny):
    model = llamapy.load(tiny)
    running = model.stream([9], 50, ignore_eos=True)
    next(running)
    steps = record_steps(model)
    model.generate(random_tokens(600), 1)
    assert steps == [[1, 255], [1, 255], [1, 90]]


def test_the_least_recently_used_prefix_goes_first(tiny):
    model = load_with_pages(tiny, 8)
    a, b, c = ([first, *random_tokens(95)] for first in (1, 2, 3))
    cached = [
        model.generate([*prompt, 9], 1).cached_tokens
        for prompt in (a[:64], b[:64], a[:64], c, a[:64], b[:64])
    ]
    assert cached[:5] == [0, 0, 64, 0, 64]
    assert cached[5] < 64


def test_by_default_idle_pages_are_bounded(tiny):
    model = llamapy.load(tiny)
    for seed in range(40):
        model.generate(random_tokens(640, seed=seed), 1)
    assert len(model.engine.cache.groups[0].ref_counts) <= 8192 // 32 + 21


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("source", ["tiny", "tiny_window"])
def test_requests_come_and_go_in_a_small_cache(request, source, seed):
    folder, rng = request.getfixturevalue(source), random.Random(seed)
    roomy, model = llamapy.load(folder), load_with_pages(folder, rng.choice([7, 12]))
    started = []
    for _ in range(40):
        prompt = random_tokens(rng.randrange(1, 100), seed=rng.randrange(3)) + random_tokens(
            rng.randrange(30)
        )
        options = SEEDED | {"max_tokens": rng.randrange(90), "seed": rng.randrange(9)}
        started.append((model.stream(prompt, **options), prompt, options))
        for _ in range(rng.randrange(8)):
            next(rng.choice(started)[0], "")
            check_pages(model)
        if rng.random() < 0.2:
            started.pop(rng.randrange(len(started)))[0].close()
    for stream, prompt, options in started:
        assert stream.result() == cold(roomy, prompt, **options)
    assert model.cache.used_pages == 0


def test_the_newest_is_set_aside_and_threads_do_not_deadlock(tiny):
    model, prompts = load_with_pages(tiny, 6), [[i + 2] for i in range(4)]
    options = SEEDED | {"max_tokens": 150}
    expected = [cold(model, prompt, **options) for prompt in prompts]
    steps = record_steps(model)
    assert cold(model, prompts, **options) == expected
    assert len(steps[0]) > 2
    assert [chunks[0] for chunks in steps[:150]] == [1] * 150  # the oldest never waits
    assert sum(map(sum, steps)) > 4 * 150  # others were computed again
    with ThreadPoolExecutor(5) as pool:
        scores = pool.submit(model.logits, random_tokens(190))
        assert list(pool.map(lambda prompt: model.generate(prompt, **options), prompts)) == expected
    assert (scores.result() == llamapy.load(tiny).logits(random_tokens(190))).all()


def test_cancelled_requests_leave_the_queue_in_one_step(tiny):
    model = llamapy.load(tiny)
    streams = [model.stream([token], **SEEDED) for token in range(200)]
    for stream in streams[100:199]:
        stream.close()
    model.engine.step()
    assert len(model.engine.scheduler.requests) == 101
    assert streams[199].result() == model.generate([199], **SEEDED)


def test_the_cache_memory_limits_a_sequence_unless_a_window_does(tiny, tiny_window, notices):
    model = load_with_pages(tiny, 4)
    assert "holds 128 tokens" in notices.text
    assert len(model.generate([5] * 100, ignore_eos=True).tokens) == 29
    with pytest.raises(llamapy.Error, match="129 tokens, but the context holds 128"):
        model.generate([5] * 129)
    prompt = random_tokens(500)
    assert load_with_pages(tiny_window, 4).generate(prompt, **SEEDED) == llamapy.load(tiny_window).generate(
        prompt, **SEEDED
    )


@pytest.mark.parametrize(("text", "size"), [("2MB", 2e6), ("1.5 m", 1.5e6), ("2MiB", 2**21), ("900000", 9e5)])
def test_sizes(tiny, text, size):
    assert len({llamapy.load(tiny, cache_memory=m).cache.free_pages for m in (text, int(size))}) == 1


@pytest.mark.parametrize("size", ["512", "lots", "-1G", -1, 1.5])
def test_bad_sizes(tiny, size):
    with pytest.raises(llamapy.Error, match=r"cache.memory"):
        llamapy.load(tiny, cache_memory=size)


def test_ctrl_c_anywhere_in_the_bookkeeping_leaves_nothing_wrong(tiny):
    model, prefix = load_with_pages(tiny, 6, threads=1), random_tokens(40)
    prompts, options = [[*prefix, 1], [*prefix, 2, 3], random_tokens(90, seed=1)], SEEDED | {"max_tokens": 8}
    expected = [cold(model, prompt, **options) for prompt in prompts]
    files = {"batch", "cache", "group", "prefix_index", "scheduler", "kv_memory", "step", "request"}

    def interrupt(frame, event, argument):
        if Path(frame.f_code.co_filename).stem in files and frame.f_code.co_name != "cancel":
            if event == "line" and next(lines) == moment:
                raise KeyboardInterrupt
            return interrupt

    for moment in range(0, 3000, 11):  # noqa: B007
        lines = itertools.count()
        try:
            sys.settrace(interrupt)
            with pytest.raises(KeyboardInterrupt):
                model.generate(prompts, **options)
        finally:
            sys.settrace(None)
        assert model.generate(prompts, **options) == expected
        assert model.cache.used_pages == 0
        check_pages(model)


def test_options_from_an_iterator_apply_to_every_prompt(tiny_chat):
    model, messages = llamapy.load(tiny_chat), [{"role": "user", "content": "a"}]
    for call, prompt in (model.generate, "a"), (model.chat, messages):
        stop = call(prompt, **SEEDED).text[5:7]
        expected = call(prompt, **SEEDED, stop=stop)
        assert expected.finish_reason == "stop"
        assert call([prompt] * 3, **SEEDED, stop=iter([stop])) == [expected] * 3


def test_a_salt_shares_whole_pages_and_only_with_its_own(tiny, monkeypatch):
    monkeypatch.setattr(
        "llamapy.engine.speculation.DraftCost._update", lambda cost: setattr(cost, "min_chance", 0)
    )
    model, prompt = llamapy.load(tiny, draft=tiny), random_tokens(90)
    alone, draft_steps, forward = model.generate(prompt, **SEEDED), [], model._drafts[0].forward
    model._drafts[0].forward = lambda chunks: draft_steps.append(chunks[0].start) or forward(chunks)
    for salt, cached in ("a", 0), ("a", 64), ("b", 0), ("", 0), ("", 64), (None, 89):
        draft_steps.clear()
        done = model.generate(prompt, **SEEDED, cache_salt=salt)
        assert (done, done.cached_tokens) == (alone, cached)
        assert salt is None or draft_steps[0] == cached
    for same in range(30, 70):
        guess = [*prompt[:same], 299, 299]
        assert model.generate(guess, 1, cache_salt="a").cached_tokens == same // 32 * 32


def test_a_later_caller_does_not_wait_for_all_of_a_long_list(tiny):
    model, prompts = llamapy.load(tiny), [random_tokens(40, seed=seed) for seed in range(100)]
    expected, streams = model.generate(prompts, **SEEDED), [model.stream(p, **SEEDED) for p in prompts]
    for number, stream in enumerate(streams):
        stream.postpone(number)
    while not streams[31].tokens:
        model.engine.step()
    steps = record_steps(model)
    assert len(model.generate([5], 3, ignore_eos=True).tokens) == len(steps) == 3
    check_pages(model)
    assert [stream.result() for stream in streams] == expected


def test_nor_does_the_list_wait_for_ever_behind_later_callers(tiny):
    model = llamapy.load(tiny)
    last, others = model.stream([5], 2, ignore_eos=True), []
    first = model.stream([6], 2, ignore_eos=True)
    last.postpone(5)
    for _ in range(60):
        waiting = sum(not one.finish_reason for one in others)
        others += [model.stream([7], 2, ignore_eos=True) for _ in range(40 - waiting)]
        model.engine.step()
    assert first.finish_reason == last.finish_reason == "length"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_while_threads_generate_gets_the_same_result(tiny_chat):
    model, messages, going = llamapy.load(tiny_chat, threads=2), [{"role": "user", "content": "a"}], True
    expected = model.chat(messages, **SEEDED)

    def generate():
        while going:
            assert model.chat(messages, **SEEDED) == expected

    with ThreadPoolExecutor(2) as pool:
        threads = [pool.submit(generate) for _ in range(2)]
        try:
            for _ in range(10):
                if not (child := os.fork()):
                    signal.alarm(60)
                    try:
                        os._exit(model.chat(messages, **SEEDED) != expected)
                    finally:
                        os._exit(2)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            going = False
    for thread in threads:
        thread.result()
