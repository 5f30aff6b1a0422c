import functools
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pages import HTML
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def page():
    """The built site, in headless Chromium."""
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
