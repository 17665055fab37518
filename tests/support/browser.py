"""Headless Chromium, watched for requests that leave the server and for errors in the page."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from support import servers

WIDE, NARROW = {"width": 1280, "height": 900}, {"width": 360, "height": 740}

# The limits only keep a broken test from hanging.
_MILLISECONDS = 120_000
expect.set_options(timeout=_MILLISECONDS)


@contextmanager
def chromium():
    program = servers.program("chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as it:
        yield it


@contextmanager
def visiting(browser, origin):
    """A new tab. Afterwards, checks that it kept to `origin` and broke no rule of the page."""
    requests, errors = [], []

    def note(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            errors.append(message.text)

    with browser.new_context(viewport=WIDE) as context:
        context.set_default_timeout(_MILLISECONDS)
        context.on("request", lambda request: requests.append(request.url))
        context.on("console", note)
        context.on("weberror", lambda error: errors.append(str(error.error)))
        context.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        yield context.new_page()
    assert requests
    assert [url for url in requests if not url.startswith((origin, "blob:", "data:"))] == []
    assert errors == []


def fits(page):
    """Whether the page needs no scrolling sideways."""
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
