"""`cluster.py TEXT`: the costs from which docs/scaling.md works out 10 TB, and its manifest."""

import json
import os
import sys

import msgspec
from backports import zstd

from benchmarks.harness import (
    GPT2,
    cold_medians,
    forget,
    prepare,
    repeated,
    row,
    run,
    scratch,
    table,
    write_texts,
)
from corpusmill._base.hashing import digest
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.manifest import ChunkEntry, FileGroup, InputStamp, fingerprint_of

TEN_TB, FILE = 10**13, 10**9
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

CALLER = """
import corpusmill, sys, time
began = time.process_time()
corpus = corpusmill.prepare(sys.argv[1], sys.argv[2], "out", ray="local", chunk_size=sys.argv[3])
print(time.process_time() - began, corpus.report["chunks"])
"""
OPEN = "import corpusmill; corpusmill.open('vast')"
ORDER = (
    "import sys; from corpusmill._rows.order import Order; "
    "Order(int(sys.argv[1]) // 1024, 128, 0).row_at(10**9)"
)


def caller(source: str, chunk_size: str) -> tuple[float, int]:
    forget()
    seconds, chunks = run(sys.executable, "-c", CALLER, source, GPT2, chunk_size).out.split()
    return float(seconds), int(chunks)


def simulate(size: int) -> None:
    """A real manifest's entries over and over, under new names, in files of 1 GB."""
    real, folder = CorpusFolder("out").read(), CorpusFolder("vast")
    file_groups = []
    for file in range(TEN_TB // FILE):
        entries = []
        for number, entry in enumerate(real.file_groups[0].entries):
            info = msgspec.structs.replace(entry.chunk.info, key=digest(file, number))
            name = f"{info.key}.{info.engine}.chunk"
            entries.append(
                ChunkEntry(
                    entry.segments, msgspec.structs.replace(entry.chunk, name=name, info=info)
                )
            )
        file_groups.append(
            FileGroup(
                [InputStamp(f"s3://crawl/{file:05}.jsonl", size, digest(file))], entries, False
            )
        )
    fingerprint = fingerprint_of(real.tokenizer, file_groups)
    vast = msgspec.structs.replace(real, file_groups=file_groups, fingerprint=fingerprint)
    folder.claim()
    folder.publish(vast.fingerprint, vast)
    timed, weighed = (run(sys.executable, "-c", OPEN, weigh=weigh) for weigh in (False, True))
    stored, chunks = sum(chunk.size for chunk in vast.chunks()), sum(1 for _ in vast.chunks())
    opening = f"{timed.seconds:.1f} s, {weighed.peak / 1e6:.0f} MB"
    listed = f"{folder.manifest.stat().st_size / 1e6:.0f} MB"
    row(real.reading["chunk_size"], f"{chunks:,}", f"{stored / 1e12:.2f} TB", listed, opening)


with scratch(sys.argv[1]) as text:
    long = write_texts("long.jsonl", repeated(text), FILE)
    os.mkdir("parts")
    with long.open("rb") as file:
        for number in range(8):
            with zstd.open(f"parts/{number}.jsonl.zst", "wb", level=1) as part:
                part.writelines(file.readlines(FILE // 8))
    jobs = {
        "one file, no Ray": lambda: prepare(long, GPT2),
        "one file, `--ray local`": lambda: prepare(long, GPT2, "--ray", "local"),
        "8 .zst files, `--ray local`": lambda: prepare("parts", GPT2, "--ray", "local"),
    }
    table("1 GB as", "Time")
    for name, seconds in cold_medians(jobs, 1).items():
        row(name, f"{seconds:.1f} s")

    table("The caller's processor time", "")
    write_texts("short.jsonl", repeated(text), 1e5)
    idle = caller("short.jsonl", "16MB")[0]
    row("for a GB that it reads itself", f"{caller('long.jsonl', '16MB')[0] - idle:.2f} s")
    (few, least), (many, most) = caller("parts", "16MB"), caller("parts", "500kB")
    row("for a chunk that a node reads", f"{(many - few) / (most - least) * 1000:.1f} ms")

    table("10 TB at --chunk-size", "Chunks", "Stored", "Manifest", "Opening it")
    for chunk_size in ("16MB", "64MB"):
        forget()
        report = json.loads(prepare(long, GPT2, "--chunk-size", chunk_size).out)
        simulate(long.stat().st_size)
    tokens, documents = (report[name] * TEN_TB // FILE for name in ("tokens", "documents"))
    run(sys.executable, "-c", "import corpusmill; corpusmill.open('out').rows(1024)")
    plan = next(CorpusFolder("out").path.glob("plans/*")).stat().st_size * TEN_TB / FILE
    timed, weighed = (run(sys.executable, "-c", ORDER, tokens, weigh=w) for w in (False, True))
    table("Tokens", "Documents", "Plan at 1,024", "An epoch's order")
    order = f"{timed.seconds:.1f} s, {weighed.peak / 1e6:.0f} MB"
    row(f"{tokens:,}", f"{documents:,}", f"{plan / 1e9:.0f} GB", order)
