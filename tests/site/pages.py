"""The manual's pages, as fenced blocks."""

from typing import NamedTuple

from harness import ROOT
from markdown_it import MarkdownIt

PAGES = sorted((ROOT / "doc").rglob("*.md"))
NAMES = [str(page.relative_to(ROOT / "doc").with_suffix("")) for page in PAGES]
HTML = ROOT / "_build/html"


class Fence(NamedTuple):
    kind: str  # A language, or a directive such as {testcode}.
    arguments: list[str]
    text: str


def fences(markdown):
    found = []
    for token in MarkdownIt().parse(markdown):
        if token.type in ("fence", "code_block"):
            kind, *arguments = token.info.split() or [""]
            found.append(Fence(kind, arguments, token.content))
    return found


def blocks_of(kind, containing=""):
    blocks = [fence for page in PAGES for fence in fences(page.read_text())]
    return [fence.text for fence in blocks if fence.kind == kind and containing in fence.text]
