"""Reads the README and docs/ as sections of code blocks, with their links and inline code."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


class Block(NamedTuple):
    kind: str
    file_name: str
    text: str


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def _slug(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def anchors(page):
    tokens = _tokens(page)
    return {_slug(tokens[k + 1].content) for k, t in enumerate(tokens) if t.type == "heading_open"}


def sections(page):
    """The blocks under each first- or second-level heading that has any."""
    tokens, found, name = _tokens(page), {}, page.stem
    for k, token in enumerate(tokens):
        if token.type == "heading_open" and token.tag in ("h1", "h2"):
            name = f"{page.stem}:{_slug(tokens[k + 1].content)}"
        elif token.type in ("fence", "code_block", "html_block"):
            kind, _, file_name = token.info.partition(" ")
            found.setdefault(name, []).append(Block(kind, file_name, token.content))
    return found


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def inline_code(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    return [t.attrs[key] for t in _inline(page) for key in ("href", "src") if key in t.attrs]
