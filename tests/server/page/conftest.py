"""One headless Chromium for all the tests of the page."""

import contextlib
import os
import shutil

import pytest

from tests.server.page.driving import PATIENCE, serving
from tests.server.page.timing import BEFORE_THE_PAGE

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # A tab lives for seconds, in which a process of its own and optimised code only cost time.
    "--renderer-process-limit=1",
    "--disable-site-isolation-trials",
    "--js-flags=--no-turbofan --no-maglev --single-threaded-gc",
]


@pytest.fixture(scope="package")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("Chromium is not on PATH: run .ci/chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture(scope="package")
def window(browser):
    """The tests share a window, since to open one costs more than most of them do."""
    with browser.new_context(
        viewport={"width": 1280, "height": 800}, reduced_motion="reduce"
    ) as context:
        context.set_default_timeout(PATIENCE * 1000)
        context.add_init_script(BEFORE_THE_PAGE)
        context.new_page()  # It would close with its last tab.
        yield context


@pytest.fixture
def visit(window):
    """Serves an agent and opens its page, which must throw nothing and ask no other server."""
    faults = []

    def visit(agent, **options):
        served = stack.enter_context(serving(agent, **options))
        stack.callback(leave, served)
        page = window.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        own = served.url, f"blob:{served.url}"
        page.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
        page.goto(served.url)
        return page, served

    def leave(served):
        for tab in window.pages[1:]:
            # A later test's server may get the same port, and with it what the page has stored.
            if tab.url.startswith(served.url):
                tab.evaluate("localStorage.clear()")
            tab.close()

    with contextlib.ExitStack() as stack:
        yield visit
    assert faults == []
