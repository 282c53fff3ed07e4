"""Every link in the docs leads somewhere, and every page can be reached."""

import re
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "models" / "README.md"])
CHAPTERS = sorted(ROOT.glob("docs/tutorial/[0-9]*.md"), key=lambda page: int(page.name.partition("-")[0]))


def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    for block in parsed(page):
        for part in block.children or ():
            if target := part.attrGet("href") or part.attrGet("src"):
                yield target


def anchors(page):
    """As GitHub makes them from headings."""
    titles = (title.content for start, title in pairwise(parsed(page)) if start.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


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
    assert len(CHAPTERS) == 11
