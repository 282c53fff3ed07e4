"""From logits to a token: against `transformers`' logits processors, and against the NumPy definition."""

import numpy as np
import pytest
import torch
import transformers
from support import load_with_pages, random_tokens, reference_logits

import llamapy
from llamapy.backends.cpu.draws import DrawMemory
from llamapy.backends.cpu.team import ThreadTeam
from llamapy.quant.formats import padded
from llamapy.sampling.draw import draw
from llamapy.sampling.options import Options, checked_options
from llamapy.sampling.sampler import Random, Sampler


class Drawer:
    """A sampler and its kernel, without a model."""

    def __init__(self, options, prompt, vocab_size):
        self.sampler, self.logits = (
            Sampler(checked_options(options), prompt, vocab_size),
            np.zeros((1, padded(vocab_size)), "f"),
        )
        self.draws = DrawMemory(self.logits)
        self.team = ThreadTeam([[self.draws.call]], 1, self.draws.scratch_floats)

    def sample(self, logits):
        self.logits[0], self.logits[0, : len(logits)] = 99, logits
        self.draws.fill([self.sampler.prepare(self.logits, 0)])
        self.team.run(0)
        (token,) = self.draws.tokens()
        self.sampler.accept(token)
        return token

    def probabilities(self):
        return self.team._memory[2].scratch.view(np.float32)[: self.logits.size]


def sample(logits, **options):
    return Drawer(Options(**options), [], len(logits)).sample(logits)


@pytest.mark.parametrize("top_p", [0, 0.01, 0.5, 0.9, 1])
@pytest.mark.parametrize("temperature", [0.01, 0.7, 3])
def test_the_sampler_draws_from_the_nucleus(temperature, top_p):
    rng, coins = np.random.default_rng(0), Random(5)
    sampler = Drawer(Options(temperature=temperature, top_p=top_p, seed=5), [], 77)
    for _ in range(200):
        logits = rng.normal(0, 3, 77).round().astype(np.float32)  # with ties
        logits[3] = -np.inf
        assert sampler.sample(logits) == draw(logits, temperature, top_p=top_p, coin=coins.coin())


@pytest.mark.parametrize("min_p", [0, 0.02, 0.5, 1])
@pytest.mark.parametrize("top_p", [0.3, 0.9, 1])
@pytest.mark.parametrize("top_k", [1, 7, 200, 999])
def test_filters_keep_what_transformers_keeps(top_k, top_p, min_p):
    rng, coins = np.random.default_rng(0), Random(5)
    options = Options(temperature=0.8, top_k=top_k, top_p=top_p, min_p=min_p, seed=5)
    if top_k > 300 and top_p == 1 and not min_p:
        options["min_p"] = 1e-9  # with no filter at all, the draw goes by id, as in run.c
    sampler = Drawer(options, [], 300)
    warpers = [
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    for _ in range(50):
        logits = rng.normal(0, rng.uniform(0.5, 5), 300).astype(np.float32)
        coin, process = coins.coin(), transformers.LogitsProcessorList(warpers)
        defined = draw(logits, 0.8, top_k, top_p, options["min_p"], coin)
        for token, dtype in (sampler.sample(logits), torch.float32), (defined, torch.float64):
            p = process(None, torch.tensor(logits, dtype=dtype)[None]).softmax(-1)[0].numpy()
            order = np.argsort(-p, kind="stable")
            assert token == order[np.searchsorted(p[order].cumsum(), coin, "right")]


@pytest.mark.parametrize("seed", range(5))
def test_softmax_rounds_as_run_c_s_running_sum_does(instruction_set, seed):
    logits, drawer = (
        np.random.default_rng(seed).normal(0, 2, 32001).astype(np.float32),
        Drawer(Options(), [], 32001),
    )
    logits[100 * seed] = 18
    drawer.sample(logits)
    weights = np.exp(logits - 18)
    assert weights.cumsum()[-1] != pytest.approx(weights.sum(dtype=float), rel=1e-4)
    np.testing.assert_allclose(drawer.probabilities()[:32001], weights / weights.cumsum()[-1], rtol=1e-6)


@pytest.mark.parametrize("spread", [0, 0.01, 1, 3, 30])
def test_a_large_nucleus_is_summed_as_run_c_sums_it(spread):
    rng, coins, drawer = np.random.default_rng(0), Random(5), Drawer(Options(seed=5), [], 32000)
    for _ in range(30):
        token = drawer.sample(rng.normal(0, spread, 32000).astype(np.float32))
        order = np.argsort(-drawer.probabilities(), kind="stable")
        sums = drawer.probabilities()[order].cumsum()
        nucleus = sums[np.searchsorted(sums, np.float32(0.9), "right")]
        assert token == order[np.searchsorted(sums, np.float32(coins.coin()) * nucleus, "right")]


def test_edges(instruction_set):
    assert sample([0, 2, 2, 1], temperature=0) == 1
    assert sample([0, 2, 3, 1], temperature=1e-20) == 2
    assert sample([0, 2, 3, 1], temperature=1e-20, logit_bias={1: 1e30}) == 1
    assert sample([0] * 8, top_p=1e-6) == 0
    assert sample([-np.inf, 0, -np.inf], top_k=2) == 1
    assert sample([0, 1, 2], temperature=1e30, logit_bias={"0": -np.inf, 2: -np.inf}) == 1
    assert {sample([0] * 3, top_k=0, top_p=1, seed=seed) for seed in range(30)} == {0, 1, 2}
    for damaged in np.nan, -np.nan, np.inf:
        with pytest.raises(llamapy.Error, match="NaN"):
            sample([0] * 40 + [damaged, 1] + [0] * 40)
    with pytest.raises(llamapy.Error, match="rules out every token"):
        sample([0], logit_bias={0: -np.inf})


def test_the_repeat_penalty_is_that_of_transformers(tiny):
    model, prompt = llamapy.load(tiny), random_tokens(100)
    padding = list(range(model.tokenizer.vocab_size, 300))
    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny).generate(
        torch.tensor([prompt]), max_new_tokens=40, repetition_penalty=1.5, suppress_tokens=padding
    )
    ours = model.generate(prompt, 40, 0, repeat_penalty=1.5).tokens
    assert ours == [token for token in reference[0, 100:].tolist() if token != 1]
    assert ours != model.generate(prompt, 40, 0).tokens


def test_presence_and_frequency_count_generated_tokens_only():
    def choices(**options):
        sampler = Drawer(Options(temperature=0, **options), [0, 0, 0], 3)
        return [sampler.sample(np.float32([2.5, 1, 0])) for _ in range(6)]

    assert choices(presence_penalty=2) == [0, 1, 0, 0, 0, 0]
    assert choices(frequency_penalty=1) == [0, 0, 1, 0, 1, 2]


def test_logprobs_are_the_model_s_own(tiny):
    model, prompt = llamapy.load(tiny), random_tokens(10)
    done = model.generate(prompt, 20, 0.5, seed=1, logprobs=3, logit_bias={7: 5}, ignore_eos=True)
    logits = reference_logits(tiny, prompt + done.tokens)[9:-1, : model.tokenizer.vocab_size]
    assert [entry.token for entry in done.logprobs] == done.tokens
    for entry, row in zip(done.logprobs, torch.tensor(logits).log_softmax(1), strict=True):
        assert entry.logprob == pytest.approx(row[entry.token].item(), abs=1e-3)
        assert list(entry.top) == row.topk(3).indices.tolist()
        assert list(entry.top.values()) == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
    assert model.generate(prompt, 1, logprobs=0, ignore_eos=True).logprobs[0].top == {}


@pytest.mark.parametrize("length", [1, 2, 257, 600])
def test_a_prompt_s_logprobs_are_the_model_s_own(tiny, length):
    model, prompt = load_with_pages(tiny, 24), random_tokens(length)
    options = {"seed": 1, "logprobs": 2, "ignore_eos": True}
    plain = model.generate(prompt, 20, **options)
    crowd = [model.stream(random_tokens(150, seed=seed), 90, **options) for seed in (1, 2)]  # takes its pages
    done = model.generate(prompt, 20, score_prompt=True, **options)
    assert (done.tokens, done.logprobs, plain.prompt_logprobs) == (plain.tokens, plain.logprobs, None)
    assert all(stream.result().finish_reason == "length" for stream in crowd)

    logits = reference_logits(tiny, prompt)[:-1, : model.tokenizer.vocab_size]
    assert [entry.token for entry in done.prompt_logprobs] == prompt[1:]
    for entry, row in zip(done.prompt_logprobs, torch.tensor(logits).log_softmax(1), strict=True):
        assert entry.logprob == pytest.approx(row[entry.token].item(), abs=1e-3)
        assert list(entry.top.values()) == pytest.approx(row.topk(2).values.tolist(), abs=1e-3)
    only = model.generate(prompt, 0, score_prompt=True, **options)
    assert (only.tokens, only.finish_reason, only.prompt_logprobs) == ([], "length", done.prompt_logprobs)


def test_a_spare_id_has_no_logprob(tiny):
    with pytest.raises(llamapy.Error, match="299 is out of range"):
        llamapy.load(tiny).generate([5, 299], score_prompt=True)


@pytest.mark.parametrize(
    "options",
    [
        {"score_prompt": "false"},
        {"top_k": -1},
        {"min_p": 2},
        {"repeat_penalty": 0},
        {"presence_penalty": "1"},
        {"frequency_penalty": float("nan")},
        {"logit_bias": {299: 1}},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {1: float("inf")}},
        {"logit_bias": [1]},
        {"logprobs": 10**6},
        {"ignore_eos": "false"},
        {"stop": 5},
    ],
    ids=str,
)
def test_bad_options(tiny, options):
    with pytest.raises(llamapy.Error):
        llamapy.load(tiny).generate("a", **options)
