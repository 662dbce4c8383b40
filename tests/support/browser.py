"""Headless Chromium helpers for tests of the HTML reports."""

import io
import shutil
import unicodedata
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright
from pypdf import PdfReader

DESKTOP_VIEWPORT, PHONE_VIEWPORT = {"width": 1280, "height": 800}, {"width": 390, "height": 844}
_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def launch_chromium():
    executable_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable_path is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=_CHROMIUM_FLAGS)


def extract_pdf_text(page):
    """Print `page` as an A4 PDF and return its text without whitespace, because table cells wrap."""
    pdf_pages = PdfReader(io.BytesIO(page.pdf(format="A4"))).pages
    # Unicode normalization expands ligatures.
    text = unicodedata.normalize("NFKC", "".join(pdf_page.extract_text() for pdf_page in pdf_pages))
    return "".join(text.split())


def read_table_rows(page, section_selector):
    """Return the cell texts of each body row of the table that the CSS `section_selector` contains."""
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.replace(/\\s+/g, ' ').trim()))"
    return page.locator(f"{section_selector} tbody tr").evaluate_all(script)
