"""Show the code that ships, and the counts that its tests make, so that no page holds a copy."""

import json
from pathlib import Path

from docutils import nodes
from sphinx.directives.code import LiteralInclude
from sphinx.util.docutils import SphinxRole

ROOT = Path(__file__).parents[2]


class Source(LiteralInclude):
    """``{source} FILE OBJECT`` shows one function of the library, with no copy button."""

    required_arguments = 2

    def run(self):
        file, name = self.arguments
        self.arguments = [f"/../src/rowmark/{file}"]
        self.options = {"pyobject": name, "caption": f"`{file}`", "class": ["source"]}
        self.options |= {"language": "python", "dedent": 4 * name.count(".")}
        return super().run()


class Total(SphinxRole):
    """``{total}`` adds up the values of a JSON file."""

    def run(self):
        self.env.note_dependency(ROOT / self.text)
        return [nodes.Text(f"{sum(json.loads((ROOT / self.text).read_text()).values()):,}")], []


def setup(app):
    app.add_directive("source", Source)
    app.add_role("total", Total())
