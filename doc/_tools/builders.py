"""The Sphinx builders behind ``make doctest`` and ``make doctest-unfixed``.

The environment chooses the pages: PAGE names them, SUITE picks those whose front matter names it,
and RAY picks every tip. JOBS pages run side by side.
"""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import versions
from blocks import heading_of, steps_in
from sandbox import sandbox
from sphinx.builders.dummy import DummyBuilder
from steps import Step


class Case(NamedTuple):
    place: str
    step: Step
    expected: str


def run_page(cases, bucket, venv):
    """Return the difference that each case shows, if any, and the seconds that all took."""
    started = time.monotonic()
    with sandbox(bucket, venv) as check:
        differences = [check(case.step, case.expected) for case in cases]
    return differences, time.monotonic() - started


class Doctest(DummyBuilder):
    name = "doctest"
    epilog = ""
    summary = "examples pass"

    def pages(self):
        names = os.environ.get("PAGE", "").split()
        pages = [name.removeprefix("doc/").removesuffix(".md") for name in names]
        known = sorted(self.env.found_docs)
        if unknown := set(pages) - set(known):
            raise SystemExit(f"No page {unknown.pop()}. Pages: {' '.join(known)}")
        return pages or list(filter(self.runs_by_default, known))

    def runs_by_default(self, page):
        if os.environ.get("RAY"):
            return page.startswith("tips/")
        return self.env.metadata[page].get("suite", "") == os.environ.get("SUITE", "")

    def case(self, block, place):
        is_run = block["step"].kind != "fix"  # Its proof runs it.
        return Case(place, block["step"], block.get("expected", "")) if is_run else None

    def write_documents(self, docnames):
        runs, verdicts = {}, []
        with ProcessPoolExecutor(int(os.environ.get("JOBS") or 1)) as pool:
            for page in self.pages():
                path = self.env.doc2path(page)
                cases = [
                    self.case(block, f"{os.path.relpath(path)}:{block.line}: {heading_of(block)}")
                    for block in steps_in(self.env.get_doctree(page))
                ]
                if cases := list(filter(None, cases)):
                    bucket = "s3://my-bucket" in path.read_text()
                    runs[page] = cases, pool.submit(run_page, cases, bucket, self.venv(page))
            for page, (cases, run) in runs.items():
                differences, seconds = run.result()
                verdicts += (passed := list(map(self.report, cases, differences)))
                print(f"{page}: {seconds:.0f} s", flush=True)
                if os.environ.get("RAY") and self.name == "doctest":
                    versions.save(self.srcdir, page, self.venv(page), all(passed))
        print(f"{sum(verdicts)} of {len(verdicts)} {self.summary}.")
        if not all(verdicts):
            raise SystemExit(1)

    def venv(self, page):
        ray = os.environ.get("RAY")
        name = f".venv/ray-{ray}" if ray else self.env.metadata[page].get("venv")
        return name and Path(self.confdir, name)

    def report(self, case, difference):
        if difference:
            print(f"\nFAILED {case.place}\n{difference}", flush=True)
        return not difference


class Unfixed(Doctest):
    """Runs each proof with the fragile code in place of the fix. Every one must then fail."""

    name = "unfixed"
    summary = "tips fail without their fix"

    def runs_by_default(self, page):
        return True

    def case(self, block, place):
        is_run = block["step"].kind == "proof"
        return Case(place, Step("fragile", block["unfixed"]), block["expected"]) if is_run else None

    def report(self, case, difference):
        if difference:
            print(f"{case.place}\n    {' '.join(difference.partition('Got')[2].split()[1:]):.150}")
        else:
            print(f"PASSES WITHOUT ITS FIX {case.place}")
        return bool(difference)


def setup(app):
    app.setup_extension("sphinx.ext.doctest")
    app.setup_extension("blocks")
    app.setup_extension("rules")
    app.add_builder(Doctest, override=True)
    app.add_builder(Unfixed)
