import shutil
from contextlib import contextmanager

import pytest

import workbench
from tests.needs import need
from tests.views.lab_server import PATIENCE

LAPTOP = {"width": 1366, "height": 768}
_QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")


@pytest.fixture(scope="session")
def broken(tmp_path_factory):
    from workbench.jobs.demo import write_broken_model

    return write_broken_model(tmp_path_factory.mktemp("views") / "broken")


@pytest.fixture(scope="session")
def mended(broken, demo_bf16):
    """The router fault, measured before and after its fix."""
    return workbench.fix(broken, reference=demo_bf16, dry_run=True, tokens=64, engine="rules")


@pytest.fixture(scope="module")
def browser():
    """Not for the session: Playwright keeps an event loop running in this thread."""
    from playwright.sync_api import expect, sync_playwright

    chromium = need(shutil.which("chromium") or shutil.which("chromium-browser"), "chromium on PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=[f"--disable-{name}" for name in _QUIET])
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    with watched_page(browser) as opened:
        yield opened


@contextmanager
def watched_page(browser):
    """Any console error or uncaught exception fails the test."""
    with browser.new_context(viewport=LAPTOP) as context:
        context.set_default_timeout(PATIENCE * 1000)
        opened, errors = context.new_page(), []
        opened.on("console", lambda said: said.type == "error" and errors.append(f"{said.text} {said.location}"))
        opened.on("pageerror", lambda error: errors.append(error.stack or str(error)))
        yield opened
        assert not errors
