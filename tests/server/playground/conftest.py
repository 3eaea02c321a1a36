"""The playground page of a live server, in headless Chromium."""

import pytest

from support.browser import chromium
from support.playground import KEY, OTHER_KEY, wait_for_model
from support.serving import served


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def address(engine):
    with served(engine, api_keys=[KEY, OTHER_KEY]) as client:
        yield str(client.base_url)


@pytest.fixture(scope="module")
def context(browser):
    credentials = {"username": "", "password": KEY}
    with browser.new_context(http_credentials=credentials, permissions=["clipboard-write"]) as context:
        yield context


@pytest.fixture
def page(context, address):
    """Yields a new tab, which starts with empty storage."""
    with context.new_page() as page:
        faults = []
        urls = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        page.goto(address)
        wait_for_model(page)
        yield page
    assert faults == []
    assert all(url.startswith((address, "data:")) for url in urls)
