"""What the engine can do, it does for every family."""

import json
import random

import numpy as np
import pytest
from support import FAMILIES, build_hf_model, check_pages, in_pieces, mean_kl, prose, random_tokens

import llamapy
from llamapy.cli import main
from llamapy.formats.locate import open_checkpoint

LATER = [
    name
    for name, settings in FAMILIES.items()
    if "family" in settings and name.split()[-1] not in ("yarn", "nemo")
]
SEEDED = {"max_tokens": 30, "seed": 3, "ignore_eos": True, "logprobs": 0}  # equal results mean equal bits


@pytest.fixture(scope="module", params=LATER)
def folder(request, tmp_path_factory):
    return build_hf_model(tmp_path_factory.mktemp("family"), **FAMILIES[request.param])


@pytest.mark.parametrize("dtype", ["f32", "bf16", "q8_0"])
def test_the_same_bits_for_any_threads_chunks_and_neighbours(folder, tmp_path, dtype):
    llamapy.export(folder, path := tmp_path / "m.bin", dtype)
    tokens, rng = random_tokens(340), random.Random(0)
    whole = llamapy.load(path, threads=1).logits(tokens)
    assert mean_kl(llamapy.load(folder).logits(tokens), whole) < 0.2  # a near tie may pick another expert
    for threads, sizes in (2, [1]), (3, [2, 3, 7, 33, 130]):
        with llamapy.load(path, threads=threads) as model:
            cut = in_pieces(model, tokens, iter(lambda sizes=sizes: rng.choice(sizes), 0), tokens[::-1])
            np.testing.assert_array_equal(cut, whole)


def test_prefixes_batches_drafts_and_sessions_change_nothing(folder, tmp_path):
    model, prompt = llamapy.load(folder, quantize="q4_0"), random_tokens(290)
    alone = model.generate(prompt, **SEEDED)
    reused = model.generate(prompt, **SEEDED)
    assert (reused, reused.cached_tokens) == (alone, 289)
    model.save_session(tmp_path / "s", prompt[:-1])
    model.cache.clear()
    assert model.generate([prompt[:99], prompt, prompt[5:]], **SEEDED)[1] == alone
    check_pages(model)

    drafting = llamapy.load(folder, quantize="q4_0", draft=folder)
    drafting.load_session(tmp_path / "s")
    restored = drafting.generate(prompt, **SEEDED)
    assert (restored, restored.cached_tokens) == (alone, 289)
    check_pages(drafting)


def test_every_format_holds_the_same_model(folder, tmp_path):
    llamapy.export(folder, tmp_path / "m.gguf")
    llamapy.export(tmp_path / "m.gguf", tmp_path / "m.bin")
    llamapy.export(tmp_path / "m.bin", tmp_path / "hf", format="hf")
    sources = folder, tmp_path / "m.gguf", tmp_path / "m.bin", tmp_path / "hf"
    assert len({llamapy.load(source).fingerprint for source in sources}) == 1


def test_a_trace_has_the_definitions_values_and_a_name_for_each(folder):
    tokens = random_tokens(80)
    kernels, reference = (llamapy.load(folder, device=device).trace(tokens) for device in ("cpu", "numpy"))
    for (_, ours), (_, expected) in zip(kernels, reference, strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-3, rtol=1e-3)
    assert len({node.name for node in kernels.nodes} - {""}) == len(kernels.nodes)


def test_the_commands_that_look_inside(folder, tmp_path, capsys):
    def report(*arguments):
        assert not main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    config = open_checkpoint(folder).config
    (tmp_path / "text").write_text(prose(300), encoding="utf-8")
    info = report("info", folder)
    assert (info["config"]["family"], info["mapped"]) == (config.family, False)
    for options in [], ["--fused"]:
        assert {node["layer"] for node in report("graph", folder, *options)["nodes"]} == {
            None,
            *range(config.n_layers),
        }
    assert 1 < report("perplexity", folder, "-f", tmp_path / "text", "--context", 100)["perplexity"] < 1e6

    assert not main(["trace", str(folder), "-i", "the lazy fox", "-o", str(tmp_path / "page.html")])
    facts = json.loads(
        (tmp_path / "page.html").read_text().split('"application/json">')[1].split("</script>")[0]
    )
    assert len(facts["attention"]) == len(facts["predictions"]) == config.n_layers
    assert len(facts["experts"]) == config.n_layers * bool(info["config"].get("n_experts"))
