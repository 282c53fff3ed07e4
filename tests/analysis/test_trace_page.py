"""`llamapy trace`, and its page in a real browser."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import tokenizers
from playwright.sync_api import expect, sync_playwright
from support import FAMILIES, build_hf_model, llamapy_command, prose, without_checksum

import llamapy
from llamapy.cli import main
from llamapy.cli.trace import MAX_TOKENS

MARKUP = [
    "</script><script>window.ran=1</script>",
    "<!--<script>",
    "<img/src=x/onerror=window.ran=1>",
    "$data${script}&amp;\"'`",
]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@contextmanager
def opened(browser, path):
    """Fails if the page logs anything, or asks for anything but itself."""
    page, logged, requests = browser.new_page(offline=True), [], []
    page.on("console", lambda message: logged.append(message.text))
    page.on("pageerror", logged.append)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    page.wait_for_selector("#attended button")
    yield page
    assert logged == []
    assert requests == [path.as_uri()]
    page.close()


def write_page(model, prompt, path):
    assert main(["trace", str(model), "-i", prompt, "-o", str(path)]) == 0
    return path


def test_markup_in_a_prompt_a_vocabulary_or_a_name_stays_text(browser, tmp_path):
    folder = build_hf_model(tmp_path / "<img src=x onerror=window.ran=1>")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(MARKUP)  # whole, as no real vocabulary would have them
    tokenizer.save(str(folder / "tokenizer.json"))
    path = write_page(folder, "".join(MARKUP) + "</script> é\n", tmp_path / "page.html")
    assert str(tmp_path) not in path.read_text()
    with opened(browser, path) as page:
        pieces = page.locator("#tokens .piece").all_text_contents()
        assert pieces[:4] == MARKUP
        assert "".join(pieces[4:]) == "</script>␣\\xc3\\xa9\\n"
        page.locator("#tokens button").nth(2).click()
        expect(page.locator("#candidates-title .piece")).to_have_text(MARKUP[2])
        expect(page.locator("#model")).to_have_text(folder.name)
        assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 2]


def test_the_page_shows_what_the_trace_computed(browser, tmp_path, tiny):
    prompt, model = prose(8), llamapy.load(tiny)
    trace = model.trace(prompt)
    arrays = {node.name: values for node, values in trace}
    weights, count, position = trace.attention_weights(), len(trace.tokens), 9

    def percents(texts):
        return [float(text.removesuffix("%")) / 100 for text in texts]

    def softmax(logits):
        exponentials = np.exp(logits[: model.tokenizer.vocab_size])
        return exponentials / exponentials.sum()

    with opened(browser, write_page(tiny, prompt, tmp_path / "page.html")) as page:
        assert page.locator("#tokens small").all_text_contents() == list(map(str, trace.tokens))
        rows = [row.split("\t") for row in page.locator("#operations tr").all_inner_texts()]
        for row, (name, values) in zip(rows, arrays.items(), strict=True):
            assert (row[0], row[3]) == (name, str(values.shape))
            assert [float(row[4]), float(row[5])] == pytest.approx([values.min(), values.max()], rel=0.01)
            assert float(row[6].split()[0]) > 0

        for _ in range(3):
            page.click("#next")
        expect(page.locator("#operation-name")).to_have_text("layers.0.wq: matmul")
        expect(page.locator("#source [aria-current=true]")).to_contain_text("self.wq")
        expect(page.locator("#formula")).to_contain_text("x @ weight.T")
        shown = page.locator("#row-values").inner_text().split(": ")[1].split(", ")[:5]
        assert list(map(float, shown)) == pytest.approx(arrays["layers.0.wq"][-1, :5], rel=0.01)

        page.fill("#layer", "1")
        expect(page.locator("#layer-number")).to_have_text("1")
        page.locator("#heads button").nth(4).click()
        page.locator("#tokens button").nth(position).click()
        pixels = page.locator("#map").evaluate(
            "map => [...map.getContext('2d').getImageData(0, 0, map.width, map.height).data]"
        )
        np.testing.assert_allclose(
            (np.reshape(pixels[3::4], (count, count)) / 255) ** 2, weights[4], atol=0.005
        )
        titles = page.locator("#attended button").evaluate_all("all => all.map(one => one.title)")
        assert percents(titles) == pytest.approx(weights[4, position, : position + 1], abs=0.005)
        page.locator("#map").hover(position={"x": 1, "y": 1})
        expect(page.locator("#map-cell")).to_contain_text("takes 100.0% from token 0")

        titles = page.locator("#predictions td:last-child").evaluate_all("all => all.map(one => one.title)")
        early = [softmax(trace.predict(arrays[f"layers.{i}.add_w2"])[position]).max() for i in range(2)]
        assert percents(titles) == pytest.approx(early, abs=0.001)
        final = softmax(arrays["classifier"][position])
        best = np.argsort(-final)[:10]
        assert page.locator("#candidates td:first-child").all_text_contents() == list(map(str, best))
        shown = percents(page.locator("#candidates td:nth-child(3)").all_text_contents())
        assert shown == pytest.approx(final[best], abs=0.001)


def test_an_empty_prompt_gives_a_page_of_one_token(browser, tmp_path, tiny_llama2c):
    with opened(browser, write_page(tiny_llama2c, "", tmp_path / "page.html")) as page:
        expect(page.locator("#tokens button")).to_have_count(1)
        expect(page.locator("#candidates tr")).to_have_count(10)


def test_a_hundred_tokens_of_a_trained_model_make_a_small_page(browser, tmp_path, smollm):
    prompt = "One, two, three, four, five. " * 9 + "One, two, three, four, five, six,"
    path = write_page(smollm, prompt, tmp_path / "page.html")
    assert path.stat().st_size < 20e6
    with opened(browser, path) as page:
        assert page.locator("#tokens button").count() >= 100
        expect(page.locator("#candidates .piece").first).to_have_text("␣seven")


def test_the_default_page_is_replaced_but_no_other_file(tmp_path, tiny):
    for prompt in "the", "the fox":
        done = llamapy_command("trace", tiny, "-f", "-", "--json", input=prompt.encode(), cwd=tmp_path)
        assert json.loads(done.stdout)["bytes"] == (tmp_path / "trace.html").stat().st_size
    (tmp_path / "mine.html").write_text("<!doctype html>mine")
    for name, cause in (
        ("mine.html", "is not a trace"),
        (".", "is not a file"),
        ("mine.html/x", "mine.html/x"),
    ):
        done = llamapy_command("trace", tiny, "-i", "the", "-o", name, cwd=tmp_path, text=True)
        assert (done.returncode, done.stderr.count("\n"), cause in done.stderr) == (1, 1, True)
    assert (tmp_path / "mine.html").read_text() == "<!doctype html>mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.html", "trace.html"]


def test_too_long_a_prompt_is_refused(tmp_path, capsys):
    folder = build_hf_model(tmp_path / "long", max_position_embeddings=2 * MAX_TOKENS)
    assert main(["trace", str(folder), "-i", "?" * (MAX_TOKENS + 1), "-o", str(tmp_path / "page.html")]) == 1
    assert "at most 1,024" in capsys.readouterr().err
    assert not (tmp_path / "page.html").exists()


def test_a_damaged_weight_is_named(tmp_path, tiny, capsys):
    path = tmp_path / "model.bin"
    llamapy.export(tiny, path)
    start = llamapy.load(path).weights.layers[1].w3.data[:64].tobytes()
    path.write_bytes(without_checksum(path.read_bytes()).replace(start, b"\xff" * 64))
    assert main(["trace", str(path), "-i", "the", "-o", str(tmp_path / "page.html")]) == 1
    assert "layers.1.w3 computed NaN" in capsys.readouterr().err


def test_each_token_s_experts_are_shown(browser, tmp_path, tiny):
    folder = build_hf_model(tmp_path / "m", **FAMILIES["mixtral"])
    trace = llamapy.load(folder).trace("the lazy fox")
    routes = [values for node, values in trace if node.operation == "route"]
    with opened(browser, write_page(folder, "the lazy fox", tmp_path / "page.html")) as page:
        shown = page.locator("#experts .expert").all_inner_texts()
        assert list(map(int, shown)) == np.array(routes)[:, :, :3].ravel().tolist()
    with opened(browser, write_page(tiny, "the", tmp_path / "page.html")) as page:
        expect(page.locator("#experts-section")).to_be_hidden()
