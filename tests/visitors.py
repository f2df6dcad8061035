"""Three people at the viewer: one with a mouse, one with only a keyboard, and one on a phone."""

import os
from pathlib import Path

from playwright.sync_api import expect

_MOST_TABS = 80


class Visitor:
    def __init__(self, kind, page):
        self.kind, self.page = kind, page

    def __call__(self, selector):
        return self.page.locator(selector)

    def sees(self, text, within="main"):
        expect(self(within).first).to_contain_text(text)

    def reach(self, selector):
        """Give an element the focus. The keyboard must get there by Tab alone."""
        self.page.wait_for_selector("body[aria-busy=false]")
        element = self(selector).first
        if self.kind != "keyboard":
            return element.focus()
        for _ in range(_MOST_TABS):
            if element.evaluate("element => element === document.activeElement"):
                return None
            self.page.keyboard.press("Tab")
        raise AssertionError(f"Tab does not reach {selector}")

    def activate(self, selector, key="Enter"):
        if self.kind != "keyboard":
            return self(selector).first.click()
        self.reach(selector)
        return self.page.keyboard.press(key)

    def enter(self, selector, text):
        self.reach(selector)
        self.page.keyboard.press("Control+a")
        self.page.keyboard.insert_text(str(text))
        self.page.keyboard.press("Enter")

    def choose(self, selector, label):
        if self.kind != "keyboard":
            return self(selector).select_option(label=label)
        self.reach(selector)
        return self.page.keyboard.type(label[0])

    def search(self, text):
        self.enter("[type=search]", text)
        self.sees(text, "main h2 bdi")

    def check_width(self, name):
        """Nothing may stick out sideways. Set CORPUSMILL_SCREENSHOTS to keep pictures."""
        if folder := os.environ.get("CORPUSMILL_SCREENSHOTS"):
            self.page.screenshot(path=Path(folder, f"{name}-{self.kind}.png"), full_page=True)
        assert self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
