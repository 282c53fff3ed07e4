"""The tutorial's programs print what its pages show, its quotations are the source, and its claims hold."""

import os
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from support import ROOT, SMOLLM, llamapy_command, prose

import llamapy
from llamapy.loading import plain

TUTORIAL = ROOT / "docs" / "tutorial"
PAGES = sorted(TUTORIAL.glob("*.md"))
ROUTE = {"tokenizer/scored_bpe.py", "model.py", "backends/reference.py", "sampling/draw.py"}
MODEL = "models/smol.bin"
PERCENTAGE = r" *(\d+)%"


def blocks(page):
    """A `python` block is a whole program with its output after it, and a `py` block is not."""
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def programs():
    for page in PAGES:
        for block, following in pairwise(blocks(page)):
            if block.info == "python":
                yield pytest.param(block.content, following.content, id=f"{page.name}:{block.map[0] + 1}")


def python(*arguments, **options):
    command = [sys.executable, "-Xutf8", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", **options)


@pytest.fixture(scope="module")
def with_model(smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorial")
    llamapy.export(smollm, folder / MODEL, "q8_0")
    return folder


@pytest.mark.parametrize(("code", "shown"), list(programs()))
def test_a_program_prints_what_is_shown(code, shown, request, tmp_path):
    folder = request.getfixturevalue("with_model") if MODEL in code or SMOLLM in code else tmp_path
    result = python("-c", code, cwd=folder)
    # Each instruction set rounds differently, as the tutorial says.
    ours, theirs = re.split(PERCENTAGE, result.stdout), re.split(PERCENTAGE, shown)
    assert ours[::2] == theirs[::2], result.stderr
    assert list(map(int, ours[1::2])) == pytest.approx(list(map(int, theirs[1::2])), abs=2)


def test_quoted_functions_are_the_source():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "llamapy").rglob("*.py"))
    quotes = [x.content for page in PAGES for x in blocks(page) if x.info == "py" and x.content[:4] == "def "]
    assert len(quotes) > 10
    assert not [function for quote in quotes for function in quote.split("\n\n\n") if function not in source]


def test_the_route_has_at_most_600_lines():
    files = [TUTORIAL / "README.md", *(ROOT / "llamapy" / name for name in ROUTE)]
    assert sum(len(path.read_text(encoding="utf-8").splitlines()) for path in files) <= 600


def check_the_opening_page(source, prompt, monkeypatch, capsys):
    """It writes what `run` does, and after loading, no code of ours runs but the route's."""
    code = next(block.content for block in blocks(TUTORIAL / "README.md") if block.info == "python")
    files, load = set(), plain.load_plain

    def load_and_watch(_):
        loaded = load(source)
        sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
        return loaded

    monkeypatch.setattr(plain, "load_plain", load_and_watch)
    try:
        exec(code.replace("Once upon a time", prompt), {})
    finally:
        sys.setprofile(None)
    package = Path(llamapy.__file__).parent
    assert {file.relative_to(package).as_posix() for file in files if file.is_relative_to(package)} == ROUTE
    run = llamapy_command("run", source, "-i", prompt, "-t", 0, "--max-tokens", 16, encoding="utf-8")
    assert capsys.readouterr().out == run.stdout


def test_the_opening_page_with_its_own_model(smollm, monkeypatch, capsys):
    check_the_opening_page(smollm, "Once upon a time", monkeypatch, capsys)


def test_the_opening_page_with_stories260k(data, monkeypatch, capsys):
    check_the_opening_page(data / "stories260K.bin", "Once upon a time", monkeypatch, capsys)


def train(*arguments):
    return python(ROOT / "export" / "train.py", *arguments)


def test_train_export_and_run(tmp_path, monkeypatch, capsys):
    text, folder = tmp_path / "text", tmp_path / "out"
    text.write_text(
        "\ufeff" + ("the fox jumps over a lazy dog\n" * 30 + "▅\n") * 100, "utf-8", newline="\r\n"
    )
    result = train(text, folder, "--steps", 200, "--layers", 1, "--heads", 1)
    assert float(re.search(r"([\d.]+) on held-out", result.stdout)[1]) < 3, result.stderr
    llamapy.export(folder / "ckpt.pt", tmp_path / "m.bin")
    done = llamapy.load(tmp_path / "m.bin").generate("the fox jumps", 12, temperature=0)
    assert done.text.startswith(" over a lazy dog\nthe fox")
    check_the_opening_page(tmp_path / "m.bin", "the fox", monkeypatch, capsys)

    saved = (folder / "ckpt.pt").read_bytes()
    (tmp_path / "short").write_text("the fox " * 400)
    for arguments, cause in ((text, folder), "give --force"), ((tmp_path / "short", tmp_path), "too short"):
        result = train(*arguments)
        assert (result.returncode, cause in result.stderr, result.stderr.count("\n")) == (1, True, 1)
    assert (folder / "ckpt.pt").read_bytes() == saved


@pytest.mark.parametrize("source", ["tiny", "llama_2", "smollm"])
def test_the_scored_bpe_gives_the_libraries_tokens(request, source):
    folder, text = request.getfixturevalue(source), prose(3000) + "🦙 x²  \n\n\ty"
    assert plain.load_plain(folder)[2].bpe.encode(text) == llamapy.load(folder).tokenizer.encode(text)


@pytest.fixture
def own_copy(tmp_path):
    """Runs Python on a copy of the package in `tmp_path`, as a reader would after editing it."""
    shutil.copytree(ROOT / "llamapy", tmp_path / "llamapy")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "LLAMAPY_CACHE": str(tmp_path / "kernels")}
    return lambda *arguments: python(*arguments, cwd=tmp_path, env=environment)


def test_the_exercise_that_adds_an_operation(own_copy, tmp_path):
    for block in blocks(TUTORIAL / "7-graph.md"):
        if named := re.match(r"# (\S+\.py)", block.content):
            path = tmp_path / named[1]
            before, method, after = (path.read_text() if path.exists() else "").partition("    def _record")
            path.write_text(f"{before}\n{block.content}\n{method}{after}")
    result = own_copy("check.py")
    assert result.stdout == "[[0.0, 2.0]]\n" * 2, result.stderr


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("operators.py", "exp(-g)", "expo(g)", "name 'expo' is not defined"),
        ("operators.py", "exp(-g)", "exp(-g", "'(' was never closed"),
        ("operators.py", "load(gate.data + i, BLOCK)", "load(gate.data, i)", "must be constants"),
        ("operators.py", "def add(job: Job,", "def add(job,", "needs a type annotation"),
        (
            "exponential.py",
            "n = rounded - ROUNDER",
            "n = rounded % ROUNDER",
            "mod(Vector(float32, 1, 32), float64)",
        ),
    ],
)
def test_a_kernel_that_does_not_compile_names_its_line(own_copy, tmp_path, file, old, new, cause):
    path = tmp_path / "llamapy/backends/cpu/kernels" / file
    source = path.read_text()
    path.write_text(source.replace(old, new, 1))
    code = "from llamapy.backends.cpu.native import load_libraries; load_libraries('common')"
    message, line = own_copy("-c", code).stderr.splitlines()[-1], source.partition(old)[0].count("\n") + 1
    assert f"cannot compile the common kernels: {path}, line {line}: " in message
    assert cause in message


def test_the_imports_that_released_docs_show():
    code = """
from llamapy import CacheFull, Entry, Error, export, load
from llamapy.backends.cpu.backend import CpuBackend
from llamapy.backends.cpu.ladder import RUNGS, Ladder, random_problem
from llamapy.convert import encode, matrix_of
from llamapy.graph import Graph
from llamapy.kv_cache import CacheLayer, KVCache, Sequence
from llamapy.planner import plan_buffers
from llamapy.quant import F32, Q4_0, Q8_0, tile, untile
from llamapy.tokenizer import TextStream
from llamapy.tokenizer.typed_bpe import TypedBPE
from llamapy.tokenizer.vocabulary import TokenType, Vocabulary
print(TypedBPE.of(Vocabulary(["a", "b", "ab"], [TokenType.NORMAL] * 3, [0.0] * 3)).encode("aab"))
"""
    assert python("-c", code).stdout == "[0, 2]\n"
