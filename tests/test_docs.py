"""The tutorial's snippets print what its pages show, and every link in the docs leads somewhere."""

import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

import llamapy

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "models" / "README.md"])
CHAPTERS = sorted(ROOT.glob("docs/tutorial/[0-9]*.md"))
MODEL = "models/smol.bin"
PERCENTAGE = r" *(\d+)%"


def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def snippets():
    for chapter in CHAPTERS:
        for block, following in pairwise(parsed(chapter)):
            if block.info == "python":
                yield pytest.param(block.content, following.content, id=f"{chapter.name}:{block.map[0] + 1}")


def links(page):
    for block in parsed(page):
        for part in block.children or ():
            if target := part.attrGet("href") or part.attrGet("src"):
                yield target


def anchors(page):
    """As GitHub makes them from headings."""
    titles = (title.content for start, title in pairwise(parsed(page)) if start.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.fixture(scope="module")
def with_model(smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorial")
    (folder / MODEL).parent.mkdir()
    llamapy.export(smollm, folder / MODEL, "q8_0")
    return folder


@pytest.mark.parametrize(("code", "shown"), list(snippets()))
def test_a_snippet_prints_what_is_shown(code, shown, request, tmp_path):
    folder = request.getfixturevalue("with_model") if "llamapy.load" in code else tmp_path
    printed = subprocess.check_output([sys.executable, "-Xutf8", "-c", code], cwd=folder, encoding="utf-8")
    # Each instruction set rounds differently, as the tutorial says.
    ours, theirs = re.split(PERCENTAGE, printed), re.split(PERCENTAGE, shown)
    assert ours[::2] == theirs[::2]
    assert list(map(int, ours[1::2])) == pytest.approx(list(map(int, theirs[1::2])), abs=2)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = []
    for link in links(page):
        url = urlsplit(link)
        target = page.parent / url.path if url.path else page
        if not url.scheme and not (target.exists() and (not url.fragment or url.fragment in anchors(target))):
            broken.append(link)
    assert not broken


def test_every_page_can_be_reached():
    index = ROOT / "docs" / "tutorial" / "README.md"
    assert {page.name for page in CHAPTERS} <= set(links(index))
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= set(links(ROOT / "README.md"))
    for chapter, following in pairwise(CHAPTERS):
        assert following.name in links(chapter)
    assert len(CHAPTERS) == 8
