"""`viewer.py TEXT`: the viewer in Chromium, on 1 GB made of the text and at 8,192 tokens a row."""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time

from harness import CORPUSMILL, GPT2, prepare, repeated, row, scratch, table, write_texts
from playwright.sync_api import sync_playwright

# This script times a change of address, until the frame with the new row has been painted.
TIME_ROW_CHANGE = """async (row) => {
    const began = performance.now();
    await new Promise((resolve) => {
        new MutationObserver(resolve).observe(document.querySelector("main"), { childList: true });
        location.hash = `row=${row}`;
    });
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    return performance.now() - began;
}"""

with scratch(sys.argv[1]) as text, sync_playwright() as playwright:
    prepare(write_texts("large.jsonl", repeated(text), 1e9), GPT2)
    os.sync()
    page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
    began = time.perf_counter()
    command = [*CORPUSMILL, "view", "out", "--seq-len", "8192", "--no-browser", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            page.goto(url)
            page.wait_for_selector(".cell")
            first = time.perf_counter() - began
            page.wait_for_load_state("networkidle")
            rows = random.Random(0).sample(range(1, int(page.get_attribute("#row", "max"))), 50)
            times = []
            for number in rows:
                page.wait_for_timeout(200)  # A quick reader stays on a row for this long.
                times.append(page.evaluate(TIME_ROW_CHANGE, number))
            began = time.perf_counter()
            page.goto(f"{url}#page=search&text=no such words")
            page.wait_for_selector("[role=status]:text-is('Nothing found')", timeout=300_000)
            searched = time.perf_counter() - began
        finally:
            process.terminate()
    table("What", "Time")
    row("From the command to the first row, planning included", f"{first:.2f} s")
    row("Any other row, median of 50", f"{statistics.median(times):.0f} ms")
    row("The slowest of those", f"{max(times):.0f} ms")
    row("A search through all of it", f"{searched:.1f} s")
