"""Use the built site as a reader does, in headless Chromium."""

import functools
import os
import shutil
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import sandbox
from harness import ROOT
from pages import HTML, PAGES, fences
from playwright.sync_api import expect, sync_playwright


@pytest.fixture(scope="module")
def page():
    chromium = shutil.which("chromium") or pytest.fail("Install Chromium, and put it on PATH.")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=HTML)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_page(
            base_url=f"http://127.0.0.1:{server.server_port}",
            permissions=["clipboard-read", "clipboard-write"],
        )
        server.shutdown()


def copy(page, within, index=0):
    page.evaluate("navigator.clipboard.writeText('')")
    page.locator(f"{within} button.copybtn").nth(index).click(force=True)
    page.wait_for_function("navigator.clipboard.readText()")
    return page.evaluate("navigator.clipboard.readText()") + "\n"


def test_searching_for_an_error_leads_to_its_tip(page):
    page.goto("/index.html")
    page.fill("input.sidebar-search", "OwnerDiedError")
    page.keyboard.press("Enter")
    page.locator("#search-results a", has_text="Objects").first.click()
    expect(page.locator("article")).to_contain_text("Don’t let a reference outlive its owner")  # noqa: RUF001


def test_a_button_copies_the_code_alone_and_fragile_code_has_none(page):
    page.goto("/tips/tasks.html")
    sturdy = fences((ROOT / "doc/tips/tasks.md").read_text())[4].text
    assert copy(page, "#leave-retries-on") == sturdy
    expect(page.locator("#leave-retries-on button.copybtn")).to_have_count(1)


def test_the_theme_follows_dark_mode(page):
    page.goto("/index.html")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="light")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_no_page_scrolls_sideways_on_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    for path in PAGES:
        page.goto(f"/{path.relative_to(ROOT / 'doc').with_suffix('.html')}")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path
    page.set_viewport_size({"width": 1280, "height": 800})


@pytest.mark.parametrize(
    ("name", "section", "printed"),
    [
        ("batch/snippets", "a-long-job-on-spot-machines", "rows_written=1000"),
        ("batch/snippets", "a-fixed-pool-of-model-workers", "rows_written=1000"),
        ("batch/snippets", "ray-data-s-built-in-checkpoint", "1000"),
        ("tips/tasks", "make-side-effects-idempotent", "['order 17: $5']"),
        ("tips/actors", "restore-state-from-a-checkpoint", "[10, 30, 60]"),
    ],
)
def test_a_pasted_snippet_runs(page, s3, name, section, printed):
    sandbox.write_reviews("s3://my-bucket/reviews")
    page.goto(f"/{name}.html")
    opening = copy(page, "article") if name.startswith("tips") else ""  # As those pages say.
    Path("pasted.py").write_text(opening + copy(page, f"#{section}"))
    bare = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    output = subprocess.check_output([sys.executable, "pasted.py"], text=True, env=bare)
    assert printed in output
