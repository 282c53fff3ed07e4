"""`export --calibrate`: its parts against plain NumPy, and its files against their sources."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
from support import FAMILIES, build_hf_model, llamapy_command, mean_kl, prose, random_tokens, with_template

import llamapy
from llamapy import Error
from llamapy.api import Model
from llamapy.calibration import balancing, calibrator, texts
from llamapy.calibration.allocation import allocate
from llamapy.calibration.rounding import FeedbackRounder
from llamapy.calibration.sensitivity import sensitivities
from llamapy.calibration.spill import Spill
from llamapy.calibration.statistics import CORRECTION_DAMPING, Statistics
from llamapy.calibration.sweep import Outline, Sweep
from llamapy.cli import main
from llamapy.convert.dtypes import choose_formats, converted, encode
from llamapy.formats.locate import open_checkpoint
from llamapy.loading.devices import DeviceChoice
from llamapy.loading.plan import LoadPlan
from llamapy.loading.resources import at_context
from llamapy.progress import no_progress
from llamapy.quant.formats import Q4_0, Q4_K, Q6_K
from llamapy.quant.scales import SEARCHES


@pytest.fixture
def never_runs(monkeypatch):
    monkeypatch.setattr(calibrator, "calibration_texts", lambda *_: pytest.fail("calibration began"))


def checkpoint(path, dtype=None):
    source = open_checkpoint(path, None, no_progress)
    return converted(source, choose_formats(source, dtype))


def model_of(source):
    return Model(LoadPlan([source], DeviceChoice(), speculate=False))


def calibrate(source, output, **options):
    return llamapy.export(source, output, "q4_0", calibrate=True, **options).calibration


def round_to_q4_0(weights, covariance):
    return FeedbackRounder(covariance, [Q4_0]).round(weights, Q4_0)


def correlated(rng, tokens, width):
    mixing = rng.normal(size=(width, width)) * np.geomspace(1, 0.01, width)[:, None]
    return (rng.normal(size=(tokens, width)) @ mixing * rng.lognormal(0, 0.5, width)).astype(np.float32)


@pytest.mark.parametrize("format", SEARCHES, ids=lambda format: format.name)
def test_feedback_halves_the_error_of_a_product(instruction_set, format):
    for width in (512,) if format.columns == 256 else (32, 72, 288):
        rng = np.random.default_rng(width)
        x, weights = correlated(rng, 2000, width), rng.normal(size=(70, width)).astype(np.float32)
        rounder = FeedbackRounder(x.T @ x / 2000 + 0.01 * np.eye(width), [format, Q6_K])
        plain, fed_back = (
            np.square(x @ (format.decode(rows)[:, :width] - weights).T).mean()
            for rows in (encode(weights, format), rounder.round(weights, format))
        )
        assert fed_back < plain / 2


def test_each_code_is_the_best_if_the_later_columns_could_be_anything():
    """The same by least squares, with no factorisation."""
    rng = np.random.default_rng(0)
    x, weights = correlated(rng, 500, 96), rng.normal(size=(8, 96)).astype(np.float32)
    covariance = np.corrcoef(x.T) + 0.1 * np.eye(96)
    covariance *= np.outer(*[np.linspace(2, 1, 96)] * 2)  # so that the columns are rounded from left to right
    rows = round_to_q4_0(weights, covariance)
    rounded, scales = Q4_0.decode(rows), rows.view(Q4_0.row)["scale"].view(np.float16)[..., 0]
    for j in range(96):
        errors = (weights - rounded)[:, :j]
        aim = weights[:, j] + np.linalg.solve(covariance[j:, j:], covariance[j:, :j] @ errors.T)[0]
        scale = scales[:, j // 32]
        assert (abs(np.clip(aim / scale, -8, 7) - rounded[:, j] / scale) < 0.52).all()


def test_zero_weights_and_silent_inputs_are_no_trouble():
    weights, statistics = np.zeros((4, 40), np.float32), Statistics(4, 40)
    weights[0] = 1
    statistics.add(np.zeros((9, 40), np.float32), np.zeros((9, 4), np.float32))
    rows = round_to_q4_0(statistics.corrected(weights), statistics.covariance())
    np.testing.assert_allclose(Q4_0.decode(rows)[:, :40], weights, atol=1e-3)


def test_the_correction_is_ridge_regression_from_the_weights():
    rng = np.random.default_rng(0)
    x, y, weights = correlated(rng, 300, 20), correlated(rng, 300, 7), correlated(rng, 7, 20)
    statistics = Statistics(7, 20)
    statistics.add(x[:100], y[:100])
    statistics.add(x[100:], y[100:])
    energies, (always, of_mean, of_own) = np.square(x).sum(axis=0), CORRECTION_DAMPING
    pull = np.sqrt(always * energies.mean() + 20 / 300 * (of_mean * energies.mean() + of_own * energies))[
        :, None
    ]
    expected = np.linalg.lstsq(np.vstack([x, pull * np.eye(20)]), np.vstack([y, pull * weights.T]))[0].T
    np.testing.assert_allclose(statistics.corrected(weights), expected, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [None, "q4_0"])
def test_a_sweep_gives_the_engines_logits(tmp_path, family, dtype):
    source = checkpoint(build_hf_model(tmp_path, **FAMILIES[family]), dtype)
    prompts, outline = (
        [random_tokens(100, seed=seed) for seed in range(3)],
        Outline(at_context(source, 100).config),
    )
    sweep, model = Sweep(outline, source.tensors, prompts, 2), model_of(source)
    for stop in range(1, len(outline.nodes) // 2, 3):  # a stretch may end anywhere
        sweep.run_to(stop)
    for prompt, logits in zip(prompts, sweep.logits(), strict=True):
        np.testing.assert_array_equal(logits, model.logits(prompt))


@pytest.mark.parametrize("family", ["llama", "mistral nemo", "qwen2", "qwen3", "granite", "gemma3"])
@pytest.mark.parametrize("roles", ["wq wk wv", "wo", "w1 w3", "w2"])
def test_balancing_leaves_the_function_as_it_was(tmp_path, family, roles):
    source = checkpoint(build_hf_model(tmp_path, **FAMILIES[family]))
    tensors, names = dict(source.tensors), [f"layers.1.{role}" for role in roles.split()]
    matrices = [tensors[name].values(0, tensors[name].shape[0]) for name in names]
    energies = np.random.default_rng(0).lognormal(0, 5, matrices[0].shape[1])
    factors = balancing.balance(source.config, source.tensors, tensors, names, energies, Spill(io.BytesIO()))
    assert factors.max() > 1.5 * factors.min()
    for name, matrix in zip(names, matrices, strict=True):
        old = tensors[name]
        tensors[name] = old.in_memory(encode(matrix * factors, old.format), old.shape, old.format)
    balanced, tokens = model_of(replace(source, tensors=tensors)), random_tokens(40)
    np.testing.assert_allclose(balanced.logits(tokens), model_of(source).logits(tokens), atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_calibrated_file_is_as_large_and_closer_to_its_source(tmp_path, few_texts, family):
    source = build_hf_model(tmp_path / "source", **FAMILIES[family])
    paths = tmp_path / "calibrated.bin", tmp_path / "plain.bin"
    calibrate(source, paths[0])
    llamapy.export(source, paths[1], "q4_0")
    assert paths[0].stat().st_size == paths[1].stat().st_size
    tokens = random_tokens(350)
    reference = llamapy.load(source).logits(tokens)
    calibrated, plain = (mean_kl(reference, llamapy.load(path).logits(tokens)) for path in paths)
    assert calibrated < 0.95 * plain


@pytest.mark.parametrize(
    ("family", "dtype"), [("phi3", "q4_k_m"), ("mixtral", "iq4_xs"), ("llama tied", "q5_k_m")]
)
def test_a_calibrated_mix_is_no_larger_and_closer_to_its_source(tmp_path, few_texts, family, dtype):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    source = build_hf_model(tmp_path / "source", **FAMILIES[family] | sizes, initializer_range=0.06)
    paths = tmp_path / "calibrated.gguf", tmp_path / "plain.gguf"
    report = llamapy.export(source, paths[0], dtype, calibrate=True).calibration
    llamapy.export(source, paths[1], dtype)
    assert paths[0].stat().st_size <= paths[1].stat().st_size
    assert report.kl_divergence < 0.9 * report.uncalibrated_kl_divergence


def test_probes_find_the_matrices_that_matter(tmp_path):
    source = checkpoint(build_hf_model(tmp_path), "q8_0")
    silent = source.tensors["layers.1.wo"]
    source.tensors["layers.1.wo"] = silent.in_memory(
        silent.read(0, silent.rows) * 0, silent.shape, silent.format
    )
    names = [name for name, tensor in source.tensors.items() if len(tensor.shape) == 2]
    found = sensitivities(
        Sweep(Outline(source.config), source.tensors, [random_tokens(40)], 1), names, no_progress
    )
    assert {name for name in names if found[name] <= 0} == {f"layers.1.w{role}" for role in "qkvo"}


@pytest.mark.parametrize("seed", range(10))
def test_bytes_go_to_the_sensitive_matrices_and_never_run_out(wide_gguf, seed):
    planned = checkpoint(wide_gguf, "q4_k_m").tensors
    names = [name for name, tensor in planned.items() if len(tensor.shape) == 2]
    found = dict(zip(names, np.random.default_rng(seed).lognormal(0, 2, len(names)), strict=True))
    formats = allocate(planned, Q4_K, [[name] for name in names], found)
    old = {name: planned[name].format for name in names}
    sizes = [
        sum(planned[n].rows * f.row_bytes(planned[n].columns) for n, f in x.items()) for x in (formats, old)
    ]
    errors = [sum(found[name] * SEARCHES[f].error for name, f in x.items()) for x in (formats, old)]
    assert sizes[0] <= sizes[1]
    assert errors[0] < errors[1]


def test_a_trained_model_loses_under_half_as_much(tmp_path, data, few_texts):
    report = calibrate(data / "stories260K.bin", tmp_path / "m.bin")
    assert 0 < report.kl_divergence < report.uncalibrated_kl_divergence / 2


def test_the_report_is_of_the_written_file_on_texts_set_aside(tmp_path, tiny, few_texts, monkeypatch):
    given, used, real = [random_tokens(96, seed=seed) for seed in range(32)], [], calibrator.calibrate_layers
    monkeypatch.setattr(calibrator, "calibration_texts", lambda *_: list(given))
    monkeypatch.setattr(calibrator, "calibrate_layers", lambda *a: used.extend(a[1].texts) or real(*a))
    report = calibrate(tiny, tmp_path / "m.bin")
    held_out = [tokens for tokens in given if tokens not in used]
    assert (report.tokens, report.held_out_tokens) == (30 * 96, 2 * 47)
    for model, reported in (
        (llamapy.load(tmp_path / "m.bin"), report.kl_divergence),
        (llamapy.load(tiny, quantize="q4_0"), report.uncalibrated_kl_divergence),
    ):
        logits = [np.concatenate([m.logits(t)[48:-1] for t in held_out]) for m in (llamapy.load(tiny), model)]
        assert mean_kl(*logits) == pytest.approx(reported, rel=1e-3)


def test_the_seed_and_the_text_decide_the_file(tmp_path, tiny_chat, few_texts):
    def made(**options):
        calibrate(tiny_chat, tmp_path / "m.bin", force=True, **options)
        return (tmp_path / "m.bin").read_bytes()

    first, long = made(), prose(5000)
    assert first == made(seed=0)
    assert len({first, made(seed=1), made(calibration_text="the dog"), made(calibration_text=long)}) == 4
    assert made(calibration_text=long) == made(calibration_text=long, seed=1)  # nothing is sampled


def test_matrices_that_gguf_cannot_hold_in_q4_0_are_passed_over(tmp_path, few_texts):
    source = build_hf_model(tmp_path / "source", hidden_size=96)  # but w2 has 172 columns
    report = calibrate(source, tmp_path / "m.gguf")
    layer = llamapy.load(tmp_path / "m.gguf").weights.layers[1]
    assert (layer.w1.format.name, layer.w2.format.name) == ("q4_0", "f16")
    assert report.kl_divergence < report.uncalibrated_kl_divergence


def test_a_q8_0_bin_can_be_the_source(tmp_path, tiny, few_texts):
    llamapy.export(tiny, tmp_path / "q8.bin", "q8_0")
    report = calibrate(tmp_path / "q8.bin", tmp_path / "m.bin")
    assert report.kl_divergence < report.uncalibrated_kl_divergence


@pytest.mark.parametrize("seed", range(25))
def test_excerpts_are_whole_but_for_the_last_and_never_too_many(llama_2, seed):
    rng, tokenizer = np.random.default_rng(seed), checkpoint(llama_2).tokenizer
    text, (count, length) = "a" + prose(int(10 ** rng.uniform(0, 4)), seed), rng.integers(2, 30, 2).tolist()
    found, tokens = texts.excerpts(tokenizer, text, count, length), tokenizer.encode(text)
    assert all(one[0] == tokenizer.bos_id for one in found)
    if len(tokens) >= count * (length - 1):
        assert list(map(len, found)) == [length] * count
    else:
        assert [token for one in found for token in one[1:]] == tokens
        assert all(len(one) == length for one in found[:-1])


def test_excerpts_come_from_all_of_a_long_text(tiny):
    tokenizer = checkpoint(tiny).tokenizer
    found = texts.excerpts(tokenizer, "".join(letter * 1_000_000 for letter in "ABCD"), 4, 50)
    assert [tokenizer.decode(one)[25] for one in found] == list("ABCD")


def test_the_model_finishes_a_short_text_and_adds_chats(tiny_chat, notices):
    source = checkpoint(tiny_chat)
    found = texts.calibration_texts(source, "the lazy dog", 12, 64, 0, no_progress)
    assert list(map(len, found)) == [64] * 12
    assert source.tokenizer.decode(found[0]).startswith("the lazy dog")
    assert sum("assistant\n" in source.tokenizer.decode(one) for one in found) == 3
    assert "the model writes" in notices.text


def test_a_template_that_fails_only_means_no_chats(tmp_path, tiny):
    source = checkpoint(with_template(tmp_path, tiny, "{{ raise_exception('no') }}"))
    assert list(map(len, texts.calibration_texts(source, None, 6, 20, 0, no_progress))) == [20] * 6


def test_progress_runs_to_its_end_and_an_interruption_leaves_nothing(tmp_path, tiny, few_texts):
    last = {}
    calibrate(tiny, tmp_path / "m.bin", progress=lambda task, done, total: last.update({task: done / total}))
    assert last == dict.fromkeys(["sampling", "calibrating", "measuring", "converting"], 1)

    def interrupt(task, done, total):
        if task == "calibrating" and done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calibrate(tiny, tmp_path / "new" / "m.bin", progress=interrupt)
    assert [path.name for path in tmp_path.iterdir()] == ["m.bin"]


@pytest.mark.parametrize(
    ("output", "options", "cause"),
    [
        ("new.bin", {"dtype": None}, "--dtype q4_0"),
        ("new.bin", {"dtype": "q8_0"}, "--dtype q4_0"),
        ("new.bin", {"calibrate": "file.txt"}, "True or False"),
        ("new.bin", {"calibrate": False, "seed": 3}, "give --calibrate"),
        ("new.bin", {"calibration_text": " \n"}, "empty"),
        ("new.bin", {"seed": 1.5}, "whole number"),
        ("new.gguf", {}, "--format bin"),  # no row is a multiple of 32
        ("old.bin", {}, "--force"),
        ("old.bin/new.bin", {}, "Not a directory"),
        (".", {"force": True}, "not a file"),
    ],
)
def test_mistakes_are_refused_before_the_work(tmp_path, tiny, never_runs, output, options, cause):
    (tmp_path / "old.bin").write_bytes(b"old")
    with pytest.raises(Error, match=cause):
        llamapy.export(tiny, tmp_path / output, **{"dtype": "q4_0", "calibrate": True} | options)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_source_in_q4_0_is_refused(tmp_path, tiny, never_runs):
    llamapy.export(tiny, tmp_path / "q4.bin", "q4_0")
    with pytest.raises(Error, match="this dtype already"):
        calibrate(tmp_path / "q4.bin", tmp_path / "m.bin")


def test_the_command_reads_a_file_as_editors_save_it(tmp_path, tiny, few_texts, capsys):
    text = prose(300).strip()
    (tmp_path / "text").write_bytes(f"\ufeff\n{text}\n\n \n".replace("\n", "\r\n").encode())
    main(["export", str(tiny), str(tmp_path / "a"), "--dtype", "q4_0", "--calibrate", str(tmp_path / "text")])
    report = calibrate(tiny, tmp_path / "b", calibration_text=text)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert f"{report.kl_divergence:.4f} on 94 other tokens" in capsys.readouterr().out


def test_the_command_reports_in_json(tmp_path, tiny):
    result = llamapy_command("export", tiny, tmp_path / "m.bin", "--dtype", "q4_0", "--calibrate", "--json")
    report = json.loads(result.stdout)["calibration"]
    assert report["tokens"] == 120 * 256
    assert 0 < report["kl_divergence"] < report["uncalibrated_kl_divergence"]
