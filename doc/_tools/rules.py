"""Fail the build on a block that nothing runs, and on text that a reader can't see."""

import re
from typing import NamedTuple

from markdown_it import MarkdownIt
from sphinx.util import logging

VISIBLE = {"{example}", "{fragile}", "{fix}", "{proof}", "{shell}", "{script}", "{install}"}
OTHER = {"{testoutput}", "{toctree}", "{raw}", "{chart}", "{eval-rst}", "{source}"}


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


def faults(markdown, checked_elsewhere=()):
    blocks = fences(markdown)
    for index, block in enumerate(blocks):
        later = "".join(b.text for b in blocks[index + 1 :] if b.kind in VISIBLE)
        if block.kind not in {*VISIBLE, *OTHER, *checked_elsewhere}:
            yield f"nothing runs a {block.kind!r} block"
        if block.kind == "{eval-rst}" and re.search(
            r"code|literalinclude|::$|>>>", block.text, re.M
        ):
            yield "nothing runs code in reStructuredText"
        name = block.arguments[0] if block.kind == "{script}" else ""
        if name not in later and f"from {name.removesuffix('.py')} import" not in later:
            yield f"nothing runs {block.arguments[0]}"
        if re.search(r":(skipif|pyversion|hide|options):|doctest:|\bmock\b", block.text):
            yield "a block skips, hides or mocks"
        if block.kind not in OTHER and "/tmp" in block.text:
            yield "a visible snippet uses /tmp, which no other node sees and a reboot empties"
    prose = re.sub(r"(?ms)^```.*?^```$", "", markdown)
    if re.search(r"<!--|^\s*%|^\[//\]:", prose, re.M):
        yield "a hidden comment holds text"
    if re.search(r"^:{3,}\{(code|literalinclude|test)", prose, re.M):
        yield "code sits in a colon fence"


def check(app, page, source):
    for fault in faults(source[0], app.config.blocks_checked_elsewhere):
        logging.getLogger(__name__).warning(fault, location=page)


def setup(app):
    app.add_config_value("blocks_checked_elsewhere", [], "env")
    app.connect("source-read", check)
