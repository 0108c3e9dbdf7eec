"""The links, anchors and source paths in the manual lead somewhere."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# What the docs' paths start from.
BASES = [ROOT, ROOT / "services/headway", ROOT / "deploy/kubernetes"]
SOURCE_FILE = re.compile(r"\w+\.(py|cpp|cu|h|proto)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def spans(page):
    return [span for block in blocks(page) for span in block.children or []]


def anchors(page):
    """As GitHub makes them."""
    tokens = blocks(page)
    titles = (tokens[n + 1].content for n, one in enumerate(tokens) if one.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_relative_links_lead_to_a_file_and_a_heading(page):
    links = {span.attrGet("href") or span.attrGet("src") for span in spans(page)} - {None}
    assert [link for link in links if "://" not in link and not leads_somewhere(page, link)] == []


@each_page
def test_source_paths_exist(page):
    code = {span.content for span in spans(page) if span.type == "code_inline"}
    # A path is known by its first folder, unless that is made by a build, or by its suffix.
    folders = {folder.name for base in BASES for folder in base.iterdir()} - {"build", "dist"}
    paths = [
        text
        for text in code
        if re.fullmatch(r"\w+(/[\w.-]+)+", text)
        and (text.split("/")[0] in folders or SOURCE_FILE.fullmatch(Path(text).name))
    ]
    assert [path for path in paths if not any((base / path).exists() for base in BASES)] == []


def test_the_readme_links_to_every_page():
    links = {span.attrGet("href") for span in spans(ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= links
