"""A browser tab that notes what no page may do: log an error, or call another origin."""

import csv
from pathlib import Path

from playwright.sync_api import expect

from tests.support.commands import DEADLINE_SECONDS

# Chromium logs each refused or failed request, whatever the page then does about it.
FAILED_REQUEST = "Failed to load resource"


class Tab:
    def __init__(self, context, url):
        self.url = url
        self.page = context.new_page()
        self.page.set_default_timeout(DEADLINE_SECONDS * 1000)
        self.requests = []
        self.errors = []
        self.expects_failed_requests = False
        self.page.on("request", lambda request: self.requests.append(request))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("dialog", lambda dialog: self.errors.append(f"a script ran: {dialog}"))
        self.page.on("console", self._note)
        self.dialog = self.page.get_by_role("dialog")

    def _note(self, message):
        is_expected = self.expects_failed_requests and FAILED_REQUEST in message.text
        if message.type in ("error", "warning") and not is_expected:
            self.errors.append(f"{message.text} at {message.location['url']}")

    def check(self):
        assert self.errors == []
        for request in self.requests:
            assert request.url.removeprefix("blob:").startswith(f"{self.url}/")
            assert "mt_" not in request.url
        assert self.page.context.cookies() == []

    def visit(self, path, heading):
        self.page.goto(f"{self.url}/#/{path}")
        self.wait_for(heading)

    def wait_for(self, heading):
        expect(self.page.get_by_role("heading", level=1)).to_have_text(heading)
        expect(self.page.locator("#page")).to_have_attribute("aria-busy", "false")

    def follow(self, link, heading=None):
        self.page.get_by_role("link", name=link, exact=True).first.click()
        self.wait_for(heading or link)

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def confirm(self, name, fields=None):
        for label, text in (fields or {}).items():
            self.dialog.get_by_label(label).fill(text)
        self.dialog.get_by_role("button", name=name, exact=True).click()

    def figure(self, label):
        return self.page.get_by_role("group", name=label, exact=True).locator(".value")

    def fact(self, label):
        return self.page.locator(f"dt:text-is('{label}') + dd")

    def card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def rows(self, table):
        return self.page.get_by_role("table", name=table, exact=True).locator("tbody tr")

    @property
    def state(self):
        return self.page.locator(".title .badge")

    def download_csv(self):
        with self.page.expect_download() as started:
            self.press("Download CSV")
        text = Path(started.value.path()).read_text(encoding="utf-8-sig")
        return list(csv.DictReader(text.splitlines()))

    def overflow_pixels(self):
        return self.page.evaluate("document.documentElement.scrollWidth - innerWidth")
