"""`--cache-type q8_0` takes less memory, and keeps every promise of the usual cache."""

import json

import numpy as np
import pytest
from support import llamapy_command, random_tokens

import llamapy

EXACT = {"max_tokens": 20, "seed": 3, "ignore_eos": True, "logprobs": 0}


@pytest.mark.parametrize("source", ["tiny", "tiny_window"])
def test_no_way_of_cutting_the_work_changes_a_bit(request, source, tmp_path):
    folder, prompt = request.getfixturevalue(source), random_tokens(300)

    def load(**options):
        return llamapy.load(folder, cache_type="q8_0", **options)

    expected = load(threads=1, speculate=False).generate(prompt, **EXACT)
    assert expected != llamapy.load(folder).generate(prompt, **EXACT)
    assert load(threads=3, draft=folder).generate([prompt[:70], prompt], **EXACT)[1] == expected

    load().save_session(tmp_path / "session", prompt[:290])
    restored = load()
    restored.load_session(tmp_path / "session")
    again = restored.generate(prompt, **EXACT)
    assert (again, again.cached_tokens) == (expected, 290)


def test_the_kernels_stay_near_the_definition_and_that_near_the_usual_cache(tiny):
    tokens = random_tokens(100)
    exact = llamapy.load(tiny).logits(tokens)
    defined, fast = (llamapy.load(tiny, device=x, cache_type="q8_0").logits(tokens) for x in ("numpy", "cpu"))
    assert 0 < np.std(defined - exact) < 0.03 * np.std(exact)
    assert np.std(fast - defined) < 0.03 * np.std(exact)


def test_a_session_moves_between_cache_types(tiny, tmp_path):
    prompt = random_tokens(50)
    for saving, loading in ("auto", "q8_0"), ("q8_0", "auto"):
        llamapy.load(tiny, cache_type=saving).save_session(tmp_path / saving, prompt[:-1])
        model = llamapy.load(tiny, cache_type=loading)
        model.load_session(tmp_path / saving)
        moved, fresh = (x.generate(prompt, 1, 0, logprobs=0) for x in (model, llamapy.load(tiny)))
        assert moved.cached_tokens == 49
        assert moved.logprobs[0].logprob == pytest.approx(fresh.logprobs[0].logprob, abs=0.1)


def test_it_takes_about_half_the_memory(smollm):
    sizes = [
        json.loads(llamapy_command("info", smollm, "--json", *option).stdout)["kv_cache_bytes_per_token"]
        for option in ([], ["--cache-type", "Q8_0"])
    ]
    assert sizes == [30 * 3 * 256, 30 * 3 * (68 + 66)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"cache_type": "q4_0"}, "one of auto, q8_0"), ({"cache_type": "q8_0", "device": "cuda"}, "GPU has no")],
)
def test_what_is_refused(tiny, options, cause):
    with pytest.raises(llamapy.Error, match=cause):
        llamapy.load(tiny, **options)
