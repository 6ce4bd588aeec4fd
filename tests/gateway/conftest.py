import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from support.gateway import http
from support.programs import need

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def api(server):
    with http(server) as connected:
        yield connected


@pytest.fixture(scope="module")
def visit():
    need("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)

        @contextmanager
        def open_page(server, path="/", **device):
            troubles = []
            with browser.new_context(**{"viewport": {"width": 1100, "height": 800}, **device}) as context:
                page = context.new_page()
                page.on("pageerror", troubles.append)
                page.on("console", lambda note: "Content Security Policy" in note.text and troubles.append(note.text))
                page.on(
                    "request",
                    lambda request: (
                        request.url.startswith("http")
                        and not request.url.startswith(server.gateway)
                        and troubles.append(request.url)
                    ),
                )
                page.goto(server.gateway + path)
                yield page
            assert not troubles

        yield open_page
