"""The viewer in Chromium.

    python -m benchmarks.corpora.viewer TEXT [rows] [run] [spike] [curation]

`rows` turns rows of 8,192 tokens on 1 GB made of the text. `run` opens a run of a million steps.
`spike` trains on 2 MB of it with a document of noise planted on line 100, and follows the spikes.
`curation` moves thresholds on 11 million documents, which take some minutes to measure first.
"""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from benchmarks.corpora import synthetic
from benchmarks.corpora.curation import random_documents
from benchmarks.harness import (
    CORPUSMILL,
    GPT2,
    prepare,
    repeated,
    row,
    run,
    scratch,
    table,
    texts_in,
    write_texts,
)

# This script times an action, until the frame after the change of an element has been painted.
TIMED = """async ([selector, action]) => {
    const began = performance.now();
    await new Promise((resolve) => {
        const watcher = new MutationObserver(() => resolve(watcher.disconnect()));
        watcher.observe(document.querySelector(selector), { childList: true });
        if (action.hash) location.hash = action.hash;
        else Object.assign(document.getElementById("slider"), action).oninput();
    });
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    return performance.now() - began;
}"""


@contextmanager
def viewing(*arguments: str) -> Iterator[str]:
    os.sync()
    command = [*CORPUSMILL, "view", *arguments, "--no-browser", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield json.loads(process.stdout.readline())["url"]
        finally:
            process.terminate()


def seconds_until(page: Page, url: str, selector: str) -> float:
    began = time.perf_counter()
    page.goto(url, wait_until="commit")
    page.wait_for_function("s => document.querySelector(s)", arg=selector, timeout=300_000)
    return time.perf_counter() - began


def spread(title: str, times: list[float]) -> None:
    row(
        f"{title}: median and slowest of {len(times)}",
        f"{statistics.median(times):.0f} and {max(times):.0f} ms",
    )


def rows(page: Page, text: Path) -> None:
    prepare(write_texts("large.jsonl", repeated(text), 1e9), GPT2)
    with viewing("out", "--seq-len", "8192") as url:
        row("The first row, planning included", f"{seconds_until(page, url, '.cell'):.2f} s")
        page.wait_for_timeout(2000)
        times = []
        for number in random.Random(0).sample(range(1, int(page.get_attribute("#row", "max"))), 50):
            page.wait_for_timeout(200)  # A quick reader stays on a row for this long.
            times.append(page.evaluate(TIMED, ["main", {"hash": f"row={number}"}]))
        spread("Any other row", times)
        began = time.perf_counter()
        page.goto(f"{url}#page=search&text=no such words")
        page.wait_for_selector("[role=status]:text-is('Nothing found')", timeout=300_000)
        row("A search through all of it", f"{time.perf_counter() - began:.1f} s")


def long_run(page: Page, text: Path) -> None:
    """The first lines are a real run's, and the others are drawn at random in their form."""
    prepare(write_texts("small.jsonl", repeated(text), 1e6), GPT2)
    flags = ["--model", "gpt2", "--size", "tiny", "--seq-len", "32", "--batch-size", "2"]
    run(*CORPUSMILL, "train", "out", *flags, "--steps", "3", "--out", "run")
    first, usual, measured = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    rng = random.Random(0)
    with open("run/metrics.jsonl", "w") as file:
        for step in range(1, 1_000_001):
            line = first if step == 1 else usual if step % 200 else measured
            drawn = {name: 3 + rng.random() for name in ("loss", "lr", "grad_norm")}
            line = line | drawn | {"step": step, "tokens": step << 15}
            file.write(json.dumps(line, separators=(",", ":")) + "\n")
    times = []
    for _ in range(5):
        with viewing("run") as url:
            times.append(1000 * seconds_until(page, url, ".curve"))
        page.goto("about:blank")
    spread("A run of a million steps, in a new viewer", times)


def spike(page: Page, text: Path) -> None:
    texts, noise = texts_in(text), random.Random(0).randbytes(600).decode("utf-16", "ignore")
    write_texts("planted.jsonl", chain(islice(texts, 99), [noise], texts), 2e6)
    flags = ["--model", "llama", "--size", "tiny", "--seq-len", "256", "--batch-size", "8"]
    flags += ["--vocab-size", "4096", "--epochs", "1", "--validation-fraction", "0"]
    run(*CORPUSMILL, "pretrain", "planted.jsonl", *flags, "--out", "run")
    times = []
    with viewing("run") as url:
        for line in Path("run/spikes.jsonl").read_text().splitlines():
            step = json.loads(line)["step"]
            page.goto("about:blank")
            seconds_until(page, f"{url}#step={step}", ".row-loss")
            row(f"The worst row of step {step}", page.inner_text("a.entry small"))
            for number in range(8):
                page.wait_for_timeout(200)
                address = f"page=rows&step={step}&row={number}"
                times.append(page.evaluate(TIMED, ["main", {"hash": address}]))
    spread("A row of a spike", times)


def curation(page: Page, text: Path) -> None:
    synthetic.write_corpus("corpus", GPT2, random_documents(11_000_000, 1_000_000))
    run(*CORPUSMILL, "curate", "corpus", "--near-duplicates", "--threshold", "min-words=1")
    with viewing("corpus") as url:
        # The usual thresholds would drop all of these short documents, and leave no work.
        address = f"{url}#page=curation&rules=0&limits=min-words=20"
        row(
            "The curation of 11 million documents opens",
            f"{seconds_until(page, address, '#slider'):.1f} s",
        )
        other = f"{address}&attribute=max-word-length"
        chosen = "#attribute-max-word-length[aria-current]"
        row("Another attribute opens", f"{seconds_until(page, other, chosen):.1f} s")
        times = []
        for stop in random.Random(0).sample(range(int(page.get_attribute("#slider", "max"))), 20):
            page.wait_for_timeout(500)
            times.append(page.evaluate(TIMED, ["#command", {"value": stop}]))
        spread("Its threshold is moved", times)


PARTS = {"rows": rows, "run": long_run, "spike": spike, "curation": curation}

if __name__ == "__main__":
    table("What", "Time")
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium") or shutil.which("chromium-headless-shell")
        browser = playwright.chromium.launch(executable_path=chromium)
        for name in sys.argv[2:] or PARTS:
            with scratch(sys.argv[1]) as source, browser.new_page() as opened:
                PARTS[name](opened, source)
