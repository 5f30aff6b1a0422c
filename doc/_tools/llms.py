"""Write llms.txt: every page, in reading order, with a link to its Markdown source."""

from pathlib import Path

from docutils import nodes


def write_index(app, error):
    if error or app.builder.name != "html":
        return
    env, root = app.env, app.config.root_doc

    def opening(page):
        paragraph = env.get_doctree(page).next_node(nodes.paragraph)
        return " ".join(paragraph.astext().split()) if paragraph else ""

    lines = [f"# {app.config.project}", "", f"> {opening(root)}", "", "## Pages", ""]
    for page in env.toctree_includes.get(root, [root]):
        lines.append(f"- [{env.titles[page].astext()}](_sources/{page}.md.txt): {opening(page)}")
    Path(app.outdir, "llms.txt").write_text("\n".join(lines) + "\n")


def setup(app):
    app.connect("build-finished", write_index)
