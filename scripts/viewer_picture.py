"""Make docs/viewer.png: a chat's row in Chromium, with the pointer on one token."""

import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

import corpusmill

PICTURE = Path(__file__).resolve().parent.parent / "docs" / "viewer.png"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = (
    ("user", "Why does my {} come out flat?"),
    ("assistant", "The dough probably rose too long."),
    ("user", "How can I tell next time?"),
    ("assistant", "Press it with a finger: the dent should fill back slowly."),
)


def screenshot() -> bytes:
    with open("chats.jsonl", "w") as file:
        for loaf in ("bread", "brioche", "baguette", "focaccia"):
            messages = [{"role": role, "content": text.format(loaf)} for role, text in TURNS]
            print(json.dumps({"messages": messages}), file=file)
    corpusmill.prepare("chats.jsonl", TOKENIZER, "chats", quiet=True)
    options = {"seq_len": 96, "packing": "none", "port": 0, "no_browser": True, "quiet": True}
    with corpusmill.view("chats", **options) as viewer, sync_playwright() as playwright:
        chromium = shutil.which("chromium-headless-shell") or shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1240, "height": 820})
        page.goto(viewer.url, wait_until="networkidle")
        page.hover(".line .loss")
        return page.screenshot()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        picture = Image.open(io.BytesIO(screenshot())).convert("RGB")
    # A palette makes the file much smaller.
    picture.quantize(256).save(PICTURE, optimize=True)
