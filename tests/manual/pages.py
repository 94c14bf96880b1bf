"""Reads the README and the pages under docs/."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MARK = re.compile(r"<!-- (continued|fragment)(?:: (.+?))? -->")


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    text: str
    mark: str | None
    remark: str | None

    def __str__(self):
        return f"{self.page.name}:{self.line}"


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def _spans(page):
    return [span for token in _tokens(page) for span in token.children or []]


def blocks(*languages, pages=PAGES):
    found = []
    for page in pages:
        above = ""
        for token in _tokens(page):
            if token.type == "fence" and token.info in languages:
                mark = MARK.match(above)
                marked = mark.groups() if mark else (None, None)
                found.append(Block(page, token.map[0] + 1, token.content, *marked))
            above = token.content if token.type == "html_block" else ""
    return found


def languages(page):
    return {token.info for token in _tokens(page) if token.type == "fence"}


def inline_code(page):
    return [span.content for span in _spans(page) if span.type == "code_inline"]


def links(page):
    return [
        target for span in _spans(page) if (target := span.attrs.get("href", span.attrs.get("src")))
    ]


def anchors(page):
    """As GitHub names the headings."""
    tokens, seen, found = _tokens(page), Counter(), set()
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            title = "".join(span.content for span in heading.children)
            name = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            found.add(f"{name}-{seen[name]}" if seen[name] else name)
            seen[name] += 1
    return found
