"""Directives for code that readers see and that ``make doctest`` runs."""

from pathlib import Path
from typing import ClassVar

from docutils import nodes
from docutils.parsers.rst import directives
from sphinx.directives.code import container_wrapper
from sphinx.util.docutils import SphinxDirective


class Runnable(SphinxDirective):
    has_content = True
    optional_arguments = 1

    def block(self, text, language, test, kind="testcode", group=None):
        node = nodes.literal_block(text, text, language=language, test=test, options={})
        node.attributes |= {"testnodetype": kind, "groups": [group or "default"]}
        self.set_source_info(node)
        return node


class Prelude(Runnable):
    """Python that every example on the page builds on."""

    def run(self):
        text = "\n".join(self.content)
        return [self.block(text, "python", text, kind="testsetup", group="*")]


class Shell(Runnable):
    """Commands for bash. A ``testoutput`` block gives what they print."""

    def run(self):
        text = "\n".join(self.content)
        test = f"sandbox.shell({text!r})"
        return [self.block(text, "bash", test, group=next(iter(self.arguments), None))]


class Script(Runnable):
    """A whole file, which a later block of the page runs."""

    required_arguments = 1
    option_spec: ClassVar = {"source": directives.path}

    def run(self):
        name, *group = self.arguments
        text = "\n".join(self.content) + "\n"
        if "source" in self.options:
            _, path = self.env.relfn2path(self.options["source"])
            self.env.note_dependency(path)
            text = Path(path).read_text()
        test = f"sandbox.write({name!r}, {text!r})"
        block = self.block(text, "python", test, group=next(iter(group), None))
        return [container_wrapper(self, block, f"`{name}`")]


def mark_fragile_code(app, doctree):
    for node in doctree.findall(nodes.literal_block):
        if node.astext().startswith("# Fragile"):
            node["classes"].append("fragile")


def setup(app):
    app.add_directive("prelude", Prelude)
    app.add_directive("shell", Shell)
    app.add_directive("script", Script)
    app.connect("doctree-read", mark_fragile_code)
