"""Drafts change how many steps a text takes, and nothing else."""

import itertools
import random
import sys
from pathlib import Path

import pytest
from support import build_hf_model, check_pages, llamapy_command, load_with_pages, random_tokens, record_steps

import llamapy
from llamapy.engine import speculation
from llamapy.engine.drafting.lookup import PromptLookup
from llamapy.engine.drafting.phrases import PhraseBook, PhraseLookup
from llamapy.formats.locate import open_checkpoint
from llamapy.tokenizer.wrappers import SentencePieceTokenizer

# The log-probabilities make equal results mean equal bits.
EXACT = {"max_tokens": 60, "seed": 3, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(autouse=True)
def draft_whatever_the_clock_says(monkeypatch):
    monkeypatch.setattr(speculation.DraftCost, "add", lambda *_: None)
    monkeypatch.setattr(speculation, "EXTRA_TOKEN", 0.03)
    monkeypatch.setattr("llamapy.api.SMALL_MODEL_BYTES", 0)


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """The tiny models' tokenizer, with other weights, fewer spare ids and a shorter context."""
    folder = tmp_path_factory.mktemp("stranger")
    return build_hf_model(folder, num_hidden_layers=1, vocab_size=292, max_position_embeddings=90)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1},
        {"temperature": 0.3, "top_k": 3, "repeat_penalty": 1.2, "frequency_penalty": 0.2},
        {"temperature": 0, "stop": ["o", "he"]},
        {"temperature": 0.2, "ignore_eos": False, "logit_bias": {1: 2}},
        {"temperature": 0, "json_schema": {"type": "array", "items": {"enum": [1, 22]}}},
    ],
    ids=str,
)
@pytest.mark.parametrize("draft", [None, "itself", "stranger"])
def test_the_tokens_are_those_of_plain_decoding(tiny, stranger, draft, options):
    model = llamapy.load(tiny, draft={"itself": tiny, "stranger": stranger}.get(draft))
    plain, steps = llamapy.load(tiny, speculate=False), record_steps(model)
    prompts = [[299, *random_tokens(length, 20, seed=length)] for length in (1, 30, 31, 62, 100)]
    expected = plain.generate(prompts, **EXACT | options)
    assert [model.generate(prompt, **EXACT | options) for prompt in prompts] == expected
    assert model.generate(prompts, **EXACT | options) == expected
    if draft and "stop" not in options:
        assert any(1 < length < 16 for step in steps[1:] for length in step)


def test_rejected_drafts_never_reach_the_prefix_cache(tiny, stranger):
    model, plain = llamapy.load(tiny, draft=stranger), llamapy.load(tiny, speculate=False)
    text = [5, 6, *model.generate([5, 6], **EXACT).tokens]
    for length in range(3, len(text)):
        again = model.generate(text[:length], **EXACT | {"max_tokens": 3})
        assert again == plain.generate(text[:length], **EXACT | {"max_tokens": 3})
        assert again.cached_tokens == length - 1


def test_an_accepted_token_saves_a_step_and_none_passes_a_limit(tiny):
    model = llamapy.load(tiny, draft=tiny, context=100)
    steps = record_steps(model)
    assert len(model.generate([5], None, 0, ignore_eos=True).tokens) == 100
    assert (sum(map(sum, steps)), len(steps) < 50) == (100, True)
    steps.clear()
    assert len(model.generate([6], 7, 0, ignore_eos=True).tokens) == sum(map(sum, steps)) == 7
    model.speculate = False
    steps.clear()
    model.generate([7], 20, 0, ignore_eos=True)
    assert steps == [[1]] * 20


@pytest.mark.parametrize("draft", [False, True])
def test_drafting_backs_off_where_it_misses(tiny, stranger, draft, monkeypatch):
    monkeypatch.setattr(speculation, "EXTRA_TOKEN", 0.12)
    model = llamapy.load(tiny, draft=stranger if draft else None)
    steps = record_steps(model)
    model.generate([5], 80 if draft else 600, temperature=5, top_p=1, seed=1, ignore_eos=True)
    assert sum(map(sum, steps)) < (1.3 if draft else 1.03) * len(steps)


def test_a_chat_that_fills_the_context(tiny_chat):
    messages = [{"role": role, "content": "the fox"} for role in ["user", "assistant"] * 3 + ["user"]]
    model, plain = (
        llamapy.load(tiny_chat, context=170, **way) for way in ({"draft": tiny_chat}, {"speculate": False})
    )
    done = model.chat(messages, **EXACT | {"max_tokens": 120, "temperature": 0})
    assert done == plain.chat(messages, **EXACT | {"max_tokens": 120, "temperature": 0})
    assert done.dropped_messages


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("source", ["tiny", "tiny_window"])
def test_requests_come_and_go_in_a_small_cache(request, source, seed):
    folder, rng = request.getfixturevalue(source), random.Random(seed)
    plain = llamapy.load(folder, speculate=False)
    model = load_with_pages(folder, 14, draft=folder) if seed % 2 else load_with_pages(folder, 7)
    started = []
    for _ in range(25):
        prompt = random_tokens(rng.randrange(1, 100), 9, seed=rng.randrange(3))
        options = EXACT | {"max_tokens": rng.randrange(90), "temperature": rng.choice([0, 0.3])}
        started.append((model.stream(prompt, **options), prompt, options))
        for _ in range(rng.randrange(30)):
            next(rng.choice(started)[0], "")
            check_pages(model)
        if rng.random() < 0.2:
            started.pop(rng.randrange(len(started)))[0].close()
    for stream, prompt, options in started:
        assert stream.result() == plain.generate(prompt, **options)
    assert model.cache.used_pages == 0
    model.generate([5], 1)
    assert not any(draft.cache.sequences for draft in model._drafts)


@pytest.mark.parametrize("draft", [False, True])
def test_ctrl_c_anywhere_leaves_nothing_wrong(tiny, draft):
    model = llamapy.load(tiny, threads=1, draft=tiny if draft else None)
    options, prompt = EXACT | {"max_tokens": 30, "temperature": 0}, random_tokens(20, 4)
    expected = llamapy.load(tiny, speculate=False).generate(prompt, **options)

    def interrupt(frame, event, argument):
        if {"drafting", "speculation.py"} & set(Path(frame.f_code.co_filename).parts):
            if event == "line" and next(lines) == moment:
                raise KeyboardInterrupt
            return interrupt

    for moment in range(0, 1200, 7):  # noqa: B007
        lines, stream = itertools.count(), model.stream(prompt, **options)
        try:
            sys.settrace(interrupt)
            with pytest.raises(KeyboardInterrupt):
                stream.result()
        finally:
            sys.settrace(None)
        assert stream.result() == expected
        check_pages(model)


def looked_up(lookup, tokens, count):
    lookup.follow(tokens)
    draft = []
    while len(draft) < count and (guess := lookup.guess(tokens, draft)).chance:
        draft.append(guess.token)
    return draft


def test_lookup_copies_and_goes_on_after_an_edit():
    source = random_tokens(200, 50_000)
    source[20] = source[61] = source[150] = 7  # so the token after the edit is no guide on its own
    lookup, tokens = PromptLookup(), [*source, 0x120000]
    for token in [*source[:60], 1, 7]:
        lookup.follow(tokens)
        tokens.append(token)
        if len(tokens) == 201 + 40:
            assert looked_up(lookup, tokens, 8) == source[40:48]
    assert looked_up(lookup, tokens, 2) == source[62:64]
    assert looked_up(PromptLookup(), [1, 2] * 20, 5) == [1, 2, 1, 2, 1]
    assert looked_up(PromptLookup(), [1], 5) == []


def test_phrases_serve_any_tokenizer(smollm, data):
    llama_2 = SentencePieceTokenizer((data / "llama2-tokenizer.model").read_bytes())
    for tokenizer in open_checkpoint(smollm).tokenizer, llama_2:
        book = PhraseBook(tokenizer)
        chance, token = book.guess(tokenizer.encode("It is one of the"))
        assert (tokenizer.piece(token), chance > 0.2) == (b" most", True)
        assert book.guess([tokenizer.vocab_size]).token < tokenizer.vocab_size  # a spare row of the model


def test_phrases_that_keep_missing_are_believed_less(tiny):
    tokenizer = open_checkpoint(tiny).tokenizer
    book = PhraseBook(tokenizer)
    known = next(token for token in range(tokenizer.vocab_size) if book.guess([token]).chance > 0.1)
    phrases, tokens = PhraseLookup(book), [known]
    for _ in range(50):
        tokens += [0, 0, known]
        phrases.follow(tokens)
    assert phrases.guess(tokens, []).chance < book.guess(tokens).chance / 10


def test_open_chat_takes_fewer_steps_whatever_others_have_asked(smollm):
    model = llamapy.load(smollm, quantize="q8_0")
    question = [{"role": "user", "content": "What is a glacier?"}]
    steps, runs = record_steps(model), []
    for client in "ab":
        steps.clear()
        runs.append((model.chat(question, cache_salt=client, **EXACT), steps[1:]))
    assert runs[0] == runs[1]
    assert len(steps) < 0.87 * len(runs[0][0].tokens)
    model.speculate = False
    assert model.chat(question, **EXACT) == runs[0][0]


def test_a_draft_model_serves_all_sequences_in_one_batch(tiny, monkeypatch):
    monkeypatch.setattr(speculation, "EXTRA_TOKEN", 0.001)
    model, sizes = llamapy.load(tiny, draft=tiny), []
    forward = model._drafts[0].forward
    model._drafts[0].forward = lambda chunks: sizes.append(len(chunks)) or forward(chunks)
    model.generate([random_tokens(9, seed=seed) for seed in range(5)], 20, 0, ignore_eos=True)
    assert sizes[0] == 5


def test_the_cost_of_a_draft_token_is_measured(monkeypatch):
    monkeypatch.undo()
    cheap, dear = speculation.DraftCost(1), speculation.DraftCost(1)
    for cost, seconds in (cheap, 1.2), (dear, 4.0):
        for hiccup in [0, 0, 50, 0, 0] * 3:
            cost.add(0, 1.0)
            cost.add(4, seconds + hiccup)
    assert cheap.min_chance < 0.15 < 0.8 < dear.min_chance


def test_a_real_model_copies_in_few_steps(smollm):
    model = llamapy.load(smollm, quantize="q8_0")
    line = "The quick brown fox jumps over the lazy dog, and then it runs far away into the woods.\n"
    text, steps, options = line * 3, record_steps(model), EXACT | {"temperature": 0}
    done = model.generate(text, **options)
    assert (done.text.startswith(line), len(steps) < 20) == (True, True)
    model.speculate = False
    assert model.generate(text, **options) == done


def test_the_command_line(tiny, stranger, llama_2):
    def run(*options):
        return llamapy_command(tiny, "-i", "the fox", "-s", 1, "--max-tokens", 30, *options)

    assert run("--draft", stranger).stdout == run("--no-speculate").stdout != b""
    assert b"times the rate of plain" in llamapy_command("bench", tiny, "--draft", stranger).stdout
    for options, cause in [
        (["--draft", llama_2], b"needs the model's tokenizer"),
        (["--draft", tiny / "absent"], b"absent: No such file"),
        (["--draft", stranger, "--no-speculate"], b"not allowed with"),
    ]:
        result = run(*options)
        assert (result.returncode > 0, cause in result.stderr, result.stderr.count(b"\n")) == (True, True, 1)


def test_a_draft_model_short_of_pages_does_not_keep_reading_its_prompts_again(tiny, tiny_window):
    model = llamapy.load(tiny_window, draft=tiny, cache_memory=700_000)
    computed, forward = [], model._drafts[0].forward
    model._drafts[0].forward = lambda chunks: computed.extend(chunks) or forward(chunks)
    model.generate([random_tokens(300, seed=seed) for seed in range(4)], 100, seed=1, ignore_eos=True)
    assert 300 < sum(chunk.stop - chunk.start for chunk in computed) < 4000
