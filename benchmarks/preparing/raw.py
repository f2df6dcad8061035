"""`raw.py pages FOLDER` or `raw.py wikipedia DUMP.xml.bz2`: from raw formats to a corpus.

The rival needs: pip install "trafilatura<1.12" lxml_html_clean faust-cchardet python-magic
"""

import bz2
import io
import json
import os
import random
import re
import statistics
import sys
from functools import partial
from pathlib import Path

from warcio import StatusAndHeaders, WARCWriter

from benchmarks.harness import (
    GPT2,
    forget,
    in_empty_folder,
    prepare,
    program,
    row,
    run,
    table,
)
from corpusmill._read.raw.web import main_text
from corpusmill._tokenize.locate import locate

SAMPLE = 4


def write_crawl(path, pages, turn=0):
    """Each turn's pages differ by a comment, so that no chunk repeats."""
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        writer = WARCWriter(file, gzip=True)
        for page in pages:
            headers = StatusAndHeaders("200 OK", [("Content-Type", "text/html")], "HTTP/1.1")
            body = io.BytesIO(page.read_bytes() + b"<!-- %d -->" % turn)
            known = {"WARC-Identified-Payload-Type": "text/html"}  # Common Crawl has this too.
            url = f"https://example.org/{page.name}"
            options = {"http_headers": headers, "warc_headers_dict": known}
            writer.write_record(writer.create_warc_record(url, "response", body, **options))


def weighed(name, source, size):
    done, seconds = timed(partial(prepare, source, GPT2, "--memory", "2GB", weigh=True))
    documents, rate = json.loads(done.out)["documents"], size / seconds / 1e6
    row(name, f"{size / 1e6:.0f} MB", f"{documents:,}", f"{rate:.1f}", f"{done.peak / 1e6:.0f} MB")


def timed(job):
    """Run a job cold, and return its result and the CPU time of all its processes."""
    forget()
    before = sum(os.times()[2:4])
    return job(), sum(os.times()[2:4]) - before


def pages(folder):
    files = sorted(path for path in folder.rglob("*.html") if not path.is_symlink())
    Path("html").mkdir()
    Path("lines").mkdir()
    for number, path in enumerate(files):
        Path(f"html/{number:05}.html").write_bytes(path.read_bytes())
    for half in range(2):
        write_crawl(Path(f"crawl/{half}.warc.gz"), files[half::2])
        lines = (json.dumps({"text": path.read_text("utf-8")}) for path in files[half::2])
        Path(f"lines/{half}.jsonl").write_text("\n".join(lines))

    table("Input", "`prepare`", "Tokens", "datatrove", "Tokens", "Times faster")
    for name, ours, theirs in (("HTML", "html", "lines"), ("WARC", "crawl", "crawl")):
        seconds = statistics.median(timed(partial(prepare, ours, GPT2))[1] for _ in range(3))
        tokens = json.loads(prepare(ours, GPT2).out)["tokens"]
        command = *program("preparing.rivals"), "pages", theirs, locate(GPT2)
        rival = timed(partial(run, *command))[1]
        their_tokens = sum(path.stat().st_size for path in Path("out/ids").glob("*.ds")) // 2
        cells = f"{seconds:.1f} s", f"{tokens:,}", f"{rival:.1f} s", f"{their_tokens:,}"
        row(name, *cells, f"{rival / seconds:.1f}")

    table("Input", "Unpacked", "Documents", "MB a CPU second", "Peak")
    size = sum(path.stat().st_size for path in files)
    weighed("WARC", "crawl", size)
    for turn in range(10):
        write_crawl(Path(f"tenfold/{turn}.warc.gz"), files, turn)
    weighed("WARC", "tenfold", 10 * size)

    from datatrove.pipeline.extractors import Trafilatura

    for path in random.Random(0).sample(files, SAMPLE):
        ours, theirs = (
            main_text(path.read_bytes()).fields["text"],
            Trafilatura().extract(path.read_text()),
        )
        for name, text in (("corpusmill", ours), ("datatrove", theirs or "")):
            print(f"\n== {path.name}, {name}: {len(text):,} characters")
            print(text if len(text) < 600 else f"{text[:400]}\n…\n{text[-200:]}")


def wikipedia(dump):
    """The dump's pages are repeated under new titles, to about 40 MB and ten times that."""
    text = bz2.decompress(dump.read_bytes())
    head, pages = (
        text[: text.index(b"<page>")],
        b"".join(re.findall(rb"(?s)<page>.*?</page>", text)),
    )
    table("Input", "Unpacked", "Documents", "MB a CPU second", "Peak")
    for turns in (least := -(-40_000_000 // len(pages)), 10 * least):
        with open("wiki.xml", "wb") as file:
            file.write(head)
            file.writelines(pages.replace(b"<title>", b"<title>%d " % x) for x in range(turns))
            file.write(b"</mediawiki>")
        weighed("Wikipedia", "wiki.xml", Path("wiki.xml").stat().st_size)


if __name__ == "__main__":
    part, source = (
        {"pages": pages, "wikipedia": wikipedia}[sys.argv[1]],
        Path(sys.argv[2]).absolute(),
    )
    with in_empty_folder():
        part(source)
