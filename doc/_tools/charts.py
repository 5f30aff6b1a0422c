"""Put the benchmark's result file on the site, so that no page holds a typed figure.

``{chart} CASE MEASURE`` draws bars. The role ``{bench}`` gives one value, as ``CASE;NAME;MEASURE``,
or the ratio between two contenders, as ``CASE;NAME/NAME;MEASURE``.
``rounds`` and ``machine`` say how the benchmark ran.
"""

import json
from html import escape
from pathlib import Path

from docutils import nodes
from sphinx.util.docutils import SphinxDirective, SphinxRole

RESULTS = Path(__file__).parents[1] / "reference/benchmark.json"


def figure(value):
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


class Chart(SphinxDirective):
    required_arguments = 2
    has_content = True

    def run(self):
        self.env.note_dependency(RESULTS)
        case, measure = self.arguments
        runs = json.loads(RESULTS.read_text())[case]
        runs = {name: run for name, run in runs.items() if measure in run}
        longest = max(run[measure] for run in runs.values())
        has_peers = any("rowmark" in name for name in runs)
        cells = [f'<span class="title">{escape(" ".join(self.content))}</span>']
        for name, run in runs.items():
            label = ("over " if run.get("capped") else "") + figure(run[measure])
            for fault in ("missing", "duplicated"):
                label += f", {run[fault]:,} rows {fault}" if run.get(fault) else ""
            style = "bar ours" if "rowmark" in name or not has_peers else "bar"
            cells.append(
                f'<span>{escape(name)}</span><span class="{style}" '
                f'style="width: {run[measure] / longest:.1%}"></span><span>{label}</span>'
            )
        return [nodes.raw("", f'<div class="chart">{"".join(cells)}</div>', format="html")]


class Bench(SphinxRole):
    def run(self):
        self.env.note_dependency(RESULTS)
        results = json.loads(RESULTS.read_text())
        if self.text == "rounds":
            return [nodes.Text(str(results["rounds"]))], []
        if self.text == "machine":
            return [nodes.Text("; and on ".join(sorted({*results["machines"].values()})))], []
        case, names, measure = " ".join(self.text.split()).split(";")
        first, *other = (results[case][name] for name in names.split("/"))
        text = f"{first[measure] / other[0][measure]:.2f}x" if other else figure(first[measure])
        return [nodes.Text(("over " if first.get("capped") else "") + text)], []


def setup(app):
    app.add_directive("chart", Chart)
    app.add_role("bench", Bench())
