"""Opening a page in a real browser."""

from playwright.sync_api import sync_playwright

from tests.support.commands import find, require


def open_offline(path):
    """The page's text and its number of images. It must ask for no other file, and leave the console empty."""
    require("chromium")
    requests, messages = [], []
    with sync_playwright() as playwright:
        # With no name resolving, not even the browser's own look-ups leave the machine.
        browser = playwright.chromium.launch(
            executable_path=find("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page = browser.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.on("pageerror", lambda error: messages.append(str(error)))
        page.goto(path.as_uri())
        text, widths = page.inner_text("body"), page.evaluate("[...document.images].map(image => image.naturalWidth)")
        browser.close()
    assert len([url for url in requests if not url.startswith("data:")]) == 1, requests
    assert messages == []
    assert all(widths)
    return text, len(widths)
