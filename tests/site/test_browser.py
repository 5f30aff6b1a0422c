"""Use the built site as a reader does, in headless Chromium."""

import re

import pytest
from pages import NAMES
from playwright.sync_api import expect

PHONE = {"width": 390, "height": 700}


@pytest.fixture
def phone(page):
    page.set_viewport_size(PHONE)
    yield page
    page.set_viewport_size({"width": 1280, "height": 800})


def style(element, name):
    return element.evaluate("(e, name) => getComputedStyle(e)[name]", name)


def contrast(*colors):
    def luminance(color):
        levels = [int(level) / 255 for level in re.findall(r"\d+", color)[:3]]
        linear = [v / 12.92 if v <= 0.04045 else ((v + 0.055) / 1.055) ** 2.4 for v in levels]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    dark, light = sorted(map(luminance, colors))
    return (light + 0.05) / (dark + 0.05)


SEARCHES = {
    "OwnerDiedError": "objects.html#don-t-let",
    "spot instance": "nodes.html#drain",
    "preemption": "nodes.html#drain",
    "preemptible vm notice": "nodes.html#drain",
    "OOMKilled": "memory.html",
    "out of memory": "memory.html",
    "oom killer": "memory.html",
    "CUDA out of memory": "memory.html#halve",
    "killed due to the node running low on memory": "memory.html",
    "exit code 137": "symptoms.html#it-died",
    "connection error code 2": "symptoms.html#it-died",
    "A worker died or was killed": "symptoms.html#it-died",
    "ObjectStoreFullError": "object-store.html",
    "OutOfDiskError": "object-store.html",
    "is over 95% full": "object-store.html#spill",
    "no space left on device": "object-store.html",
    "object spilling": "object-store.html#spill",
    "ObjectFetchTimedOutError": "object-store.html#compute",
    "backpressure": "object-store.html#limit",
    "missed too many heartbeats": "nodes.html#allow",
    "node marked dead": "nodes.html#allow",
    "No available node types can fulfill resource request": "stuck.html#fail",
    "job hangs": "stuck.html",
    "deadlock": "stuck.html#don-t-hold",
    "PENDING_NODE_ASSIGNMENT": "stuck.html#see",
    "cancel task timeout": "stuck.html#cancel",
    "straggler": "stuck.html#run",
    "Failed to connect to GCS": "head.html#keep",
    "head node crash redis": "head.html",
    "placement group node died": "nodes.html#restart",
    "max_errored_blocks": "ray-data.html#catch",
    "FailureConfig": "ray-train.html#set",
    "serve replica unhealthy": "ray-serve.html#give",
    "device-side assert": "bad-rows.html#replace",
    "rate limit 429": "llm.html",
    "corrupt image": "images.html",
    "excel leading zeros": "spreadsheets.html",
}


@pytest.mark.parametrize("query", SEARCHES)
def test_a_search_finds_its_section_in_the_first_three_hits(page, query):
    page.goto("/index.html")
    page.fill("input.sidebar-search", query)
    page.keyboard.press("Enter")
    hits = page.locator("#search-results li")
    expect(hits.first.locator("p")).to_contain_text(re.compile(r"\w+ \w+ \w+"))
    links = [hit.locator("a").get_attribute("href") for hit in hits.all()[:3]]
    assert any(SEARCHES[query] in link for link in links), links


def test_a_query_stays_text(page):
    page.goto("/search.html?q=<zzyzx>")
    expect(page.locator("article")).to_contain_text("No section matches “<zzyzx>”")


@pytest.mark.parametrize("theme", ["dark", "light"])
def test_a_tip_reads_well_in_each_theme(phone, theme):
    phone.emulate_media(color_scheme=theme)
    phone.goto("/tips/tasks.html")
    background = style(phone.locator("body"), "backgroundColor")
    assert (background == "rgb(255, 255, 255)") == (theme == "light")
    labels = phone.locator("#leave-retries-on .part-label")
    expect(labels).to_contain_text(["Fragile", "Output", "Fix", "Proof", "Output"])
    colors = {style(labels.nth(index), "color") for index in (0, 2, 3)}
    assert len(colors) == 3
    assert min(contrast(color, background) for color in colors) > 4.5

    button = phone.locator(".fix button.copybtn").first
    assert style(button, "opacity") == "1"
    assert contrast(style(button.locator("svg"), "stroke"), style(button, "backgroundColor")) > 4.5
    assert min(button.bounding_box()[side] for side in ("width", "height")) >= 44
    phone.keyboard.press("Tab")
    button.focus()
    assert style(button, "outlineStyle") == "solid"
    assert style(phone.locator(".fix .nn").first, "textDecorationLine") == "none"


def test_a_phones_first_screen_links_to_the_quickstart(phone):
    phone.goto("/index.html")
    expect(phone.locator("article a[href='quickstart.html']").first).to_be_in_viewport()


def test_no_page_and_no_table_of_sentences_scrolls_sideways_on_a_phone(phone):
    for name in NAMES:
        phone.goto(f"/{name}.html")
        assert phone.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], name
        for cell in phone.locator(".cards tbody tr:first-child td").all():
            assert 280 < cell.bounding_box()["width"] < PHONE["width"], name


def test_the_api_gives_each_default_beside_its_argument(page):
    page.goto("/reference/api.html")
    for argument, default in [("batch_size", "256"), ("commit_interval_s", "30")]:
        entry = page.locator("dd li", has=page.locator(f"strong:text-is('{argument}')"))
        expect(entry).to_contain_text(f"default: {default}")
