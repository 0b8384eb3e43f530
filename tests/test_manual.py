"""Every relative link in the Markdown files leads to a file, and to a heading if it names one."""

import re
from functools import cache
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@cache
def blocks(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def anchors(page):
    """Spell each heading of the page as GitHub does in a link."""
    titles = [
        "".join(piece.content for piece in title.children)
        for opening, title in pairwise(blocks(page))
        if opening.type == "heading_open"
    ]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    pieces = [piece for block in blocks(page) for piece in block.children or []]
    links = [link for piece in pieces if (link := piece.attrGet("href") or piece.attrGet("src"))]
    return [link for link in links if not resolves(link, page)]


def resolves(link, page):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / url.path if url.path else page
    return target.exists() and (not url.fragment or url.fragment in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `One` thing's name\n\n```sh\n# comment\n```\n\n"
        "[good](#one-things-name) [bad](page.md#comment) ![bad](gone.svg)\n"
    )
    assert broken_links(page) == ["page.md#comment", "gone.svg"]
