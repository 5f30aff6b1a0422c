"""Keep the results of ``make doctest RAY=...``, and show them on each page that has some."""

import json
import subprocess
from pathlib import Path

from docutils import nodes

RESULTS = "reference/ray_versions.json"


def load(source):
    path = Path(source, RESULTS)
    return json.loads(path.read_text()) if path.exists() else {}


def save(source, page, venv, passed):
    script = "import importlib.metadata as m; print(m.version('ray'))"
    version = subprocess.check_output([venv / "bin/python", "-c", script], text=True).strip()
    results = load(source)
    results.setdefault(page, {})[version] = passed
    Path(source, RESULTS).write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")


def show(app, doctree, page):
    results, sentences = load(app.srcdir).get(page, {}), []
    for wanted, words in [(True, "Every example here passes"), (False, "Some examples differ")]:
        if versions := [version for version, passed in results.items() if passed == wanted]:
            sentences.append(f"{words} on Ray {', '.join(versions)}.")
    if sentences:
        opening = doctree.next_node(nodes.paragraph)
        line = nodes.paragraph(text=" ".join(sentences), classes=["examples", "versions"])
        opening.parent.insert(opening.parent.index(opening) + 1, line)


def setup(app):
    app.connect("doctree-resolved", show)
