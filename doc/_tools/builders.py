"""The Sphinx builders behind ``make doctest`` and ``make doctest-unfixed``."""

import os
import tempfile
import time

from blocks import heading_of, steps_in
from sandbox import sandbox
from sphinx.builders.dummy import DummyBuilder
from steps import Step

TORCH_PAGE = "tips/training"


class Doctest(DummyBuilder):
    """Runs the pages named in $PAGE, or every page that needs no torch."""

    name = "doctest"
    epilog = ""

    def init(self):
        from harness import ray_environment

        # Reading the API page imports Ray, which reads its settings once, before any page runs.
        os.environ.update(ray_environment(tempfile.gettempdir()))
        self.failures = self.total = 0

    def default_pages(self):
        print(f"{TORCH_PAGE} needs torch, and runs under `make doctest-torch`.")
        return self.env.found_docs - {TORCH_PAGE}

    def write_documents(self, docnames):
        names = os.environ.get("PAGE", "").split()
        pages = [name.removeprefix("doc/").removesuffix(".md") for name in names]
        if unknown := set(pages) - self.env.found_docs:
            known = " ".join(sorted(self.env.found_docs))
            raise SystemExit(f"No page {unknown.pop()}. Pages: {known}")
        for page in pages or sorted(self.default_pages()):
            if blocks := steps_in(self.env.get_doctree(page)):
                started = time.monotonic()
                with sandbox("s3://my-bucket" in self.env.doc2path(page).read_text()) as check:
                    for block in blocks:
                        self.test(check, block, f"doc/{page}.md:{block.line}: {heading_of(block)}")
                print(f"{page}: {time.monotonic() - started:.0f} s", flush=True)

    def test(self, check, block, place):
        if block["step"].kind == "fix":
            return  # Its proof runs it.
        self.total += 1
        if difference := check(block["step"], block.get("expected", "")):
            self.failures += 1
            print(f"\nFAILED {place}\n{difference}", flush=True)

    def finish(self):
        print(f"{self.total - self.failures} of {self.total} examples pass.")
        if self.failures:
            raise SystemExit(1)


class Unfixed(Doctest):
    """Runs each proof with the fragile code in place of the fix. Every one must then fail."""

    name = "unfixed"

    def default_pages(self):
        return self.env.found_docs

    def test(self, check, block, place):
        if block["step"].kind != "proof":
            return
        self.total += 1
        if difference := check(Step("fragile", block["unfixed"]), block["expected"]):
            print(f"{place}\n    {' '.join(difference.partition('Got')[2].split()[1:]):.150}")
        else:
            self.failures += 1
            print(f"PASSES WITHOUT ITS FIX {place}")

    def finish(self):
        print(f"{self.total - self.failures} of {self.total} tips fail without their fix.")
        if self.failures:
            raise SystemExit(1)


def setup(app):
    app.add_builder(Doctest, override=True)
    app.add_builder(Unfixed)
