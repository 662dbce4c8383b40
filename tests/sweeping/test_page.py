"""The sweep's HTML page, on screen and in print."""

import pytest
from support.browser import DESKTOP_VIEWPORT, PHONE_VIEWPORT, extract_pdf_text, launch_chromium, read_table_rows
from support.models import make_labeled_images
from support.sweep_attacks import ScoreBasedFade

import blindprobe
from blindprobe.testing.toy import ToyVictim

pytestmark = pytest.mark.browser

SMALL_PHONE_VIEWPORT = {"width": 390, "height": 720}
MARKUP_INJECTION = '<img src=x onerror="document.title=1"><script>alert(1)</script>{{ 7 * 7 }}'
EXPECTED_HEADLINE = "Return only the top label: 8 of 8 images stay right under attack, up from 0"


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium_browser:
        yield chromium_browser


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    options = {"attack": ScoreBasedFade(), "budget": 30, "price": 1.5, "currency": "EUR"}
    return blindprobe.sweep(
        ToyVictim(description=MARKUP_INJECTION),
        make_labeled_images(*[5, 6] * 4),
        tmp_path_factory.mktemp("sweep"),
        **options,
    )


@pytest.mark.parametrize("viewport", [DESKTOP_VIEWPORT, SMALL_PHONE_VIEWPORT], ids=["desktop", "phone"])
def test_conclusion_is_visible_without_scrolling(browser, results, viewport):
    page, url = browser.new_page(viewport=viewport), (results.folder / "report.html").as_uri()
    browser_events, requests = [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda message: browser_events.append(str(message)))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url)

    assert (browser_events, requests, page.locator("script").count()) == ([], [url], 0)
    assert MARKUP_INJECTION in page.inner_text("header")
    assert page.inner_text("h1") == EXPECTED_HEADLINE
    assert "Attacks succeeded on 0 of 8 images, against 8 of 8" in page.inner_text(".findings")
    findings_box = page.locator(".findings").bounding_box()
    assert findings_box["y"] + findings_box["height"] <= viewport["height"]
    assert page.evaluate("document.documentElement.scrollWidth") == viewport["width"]
    assert page.locator("#configurations .scroll").evaluate("box => box.scrollWidth <= box.clientWidth")


def test_table_rows_have_paired_changes_and_link_to_their_reports(browser, results):
    page = browser.new_page(viewport=DESKTOP_VIEWPORT)
    page.goto((results.folder / "report.html").as_uri())
    undefended_row, label_only_row, *other_rows = read_table_rows(page, "#configurations")
    assert undefended_row[1:] == ["100% (8 of 8)", "100% (8 of 8)", "0% (0 of 8)", "6.5", "0.0097 EUR"]
    assert label_only_row[2].startswith("0% (0 of 8) -100 points, better (-100 to -")
    assert read_table_rows(page, "#limits")[0][1:] == ["8", "8"]

    pdf_text = extract_pdf_text(page)
    for row in (undefended_row, label_only_row, *other_rows):
        assert [text for text in row if text.replace(" ", "") not in pdf_text] == []

    page.click("#configurations tr.best a")
    assert "(defence=label)" in page.inner_text("header")
    assert "This run is one configuration" in page.inner_text(".next")


@pytest.mark.parametrize("viewport", [DESKTOP_VIEWPORT, SMALL_PHONE_VIEWPORT], ids=["desktop", "phone"])
def test_legends_stay_inside_their_charts(browser, tmp_path, viewport):
    sweep_axes = {"eps": ["4/255", "8/255"], "access": ["scores", "top-3"], "defence": ["jpeg:75"]}
    results = blindprobe.sweep(
        ToyVictim(), make_labeled_images(5, 6), tmp_path, attack=ScoreBasedFade(), budget=10, vary=sweep_axes
    )
    page = browser.new_page(viewport=viewport)
    page.goto((results.folder / "report.html").as_uri())
    overflowing_texts = page.locator("#limits figure text").evaluate_all(
        """texts => texts
            .filter(text => text.getBoundingClientRect().right > text.closest("figure").getBoundingClientRect().right)
            .map(text => text.textContent)"""
    )
    assert overflowing_texts == []
    assert page.evaluate("document.documentElement.scrollWidth") == viewport["width"]
    assert page.locator("#limits figcaption").all_inner_texts() == [
        f"access {access}, eps {eps}" for eps in sweep_axes["eps"] for access in sweep_axes["access"]
    ]


def test_incomplete_sweep_recommends_nothing(browser, tmp_path):
    results = blindprobe.sweep(
        ToyVictim(), make_labeled_images(*[5] * 8), tmp_path, attack=ScoreBasedFade(), budget=30, max_queries=200
    )
    page = browser.new_page(viewport=PHONE_VIEWPORT)
    page.goto((results.folder / "report.html").as_uri())
    assert page.inner_text("h1") == "The sweep is incomplete, so it recommends nothing yet"
    assert "the cap of 200" in page.inner_text(".alerts") and "Not reached: Round" in page.inner_text(".alerts")
    assert read_table_rows(page, "#configurations")[1][2].startswith("0% to ")
