"""Write the index that search.js reads: each section, with its prose and its output."""

import json
from pathlib import Path

from docutils import nodes

LINKS_ONLY = "Ray\N{RIGHT SINGLE QUOTATION MARK}s docs: "


def own_text(section, is_wanted):
    found = (
        node
        for child in section.children
        if not isinstance(child, nodes.section)
        for node in child.findall(is_wanted)
    )
    return " ".join(" ".join(node.astext() for node in found).split())


def is_prose(node):
    is_plain = isinstance(node, nodes.paragraph) and not node["classes"]
    return is_plain and not node.astext().startswith(LINKS_ONLY)


def is_output(node):
    return isinstance(node, nodes.literal_block) and node.get("testnodetype") == "testoutput"


def collect(app, doctree, page):
    if app.builder.name != "html":
        return
    for section in doctree.findall(nodes.section):
        app.env.search_sections.append(
            {
                "url": f"{page}.html#{section['ids'][0]}",
                "page": app.env.titles[page].astext(),
                "title": section[0].astext(),
                "prose": own_text(section, is_prose),
                "output": own_text(section, is_output),
            }
        )


def write(app, error):
    if not error and app.builder.name == "html":
        index = {"sections": app.env.search_sections, "synonyms": app.config.search_synonyms}
        Path(app.outdir, "sections.js").write_text(f"const INDEX = {json.dumps(index)};\n")


def setup(app):
    app.add_config_value("search_synonyms", {}, "html")
    app.connect("builder-inited", lambda app: setattr(app.env, "search_sections", []))
    app.connect("doctree-resolved", collect)
    app.connect("build-finished", write)
