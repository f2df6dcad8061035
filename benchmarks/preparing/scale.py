"""`scale.py TEXT`: formats, an unchanged input and small edits, on 1 GB made by repetition."""

import csv
import json
import shutil
import statistics
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from backports import zstd
from zlib_ng import gzip_ng

from benchmarks.harness import (
    GPT2,
    cold_medians,
    forget,
    prepare,
    repeated,
    row,
    scratch,
    table,
    texts_in,
    write_texts,
)


def convert(source: Path) -> list[str]:
    with open("big.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "text")])
        csv.writer(file).writerows(enumerate(texts_in(source)))
    texts = texts_in(source)
    with pq.ParquetWriter("big.parquet", pa.schema({"text": pa.string()})) as out:
        while group := list(islice(texts, 10_000)):
            out.write_table(pa.table({"text": group}))
    for packed in (zstd.open("big.jsonl.zst", "wb"), gzip_ng.open("big.jsonl.gz", "wb", 6)):
        with source.open("rb") as plain, packed:
            shutil.copyfileobj(plain, packed)
    return [str(source), "big.csv", "big.parquet", "big.jsonl.zst", "big.jsonl.gz"]


def edit(source: Path, share: float, added: int, removed: int) -> None:
    lines = source.read_bytes().splitlines(keepends=True)
    at = int(len(lines) * share)
    lines[at : at + removed] = [b'{"text": "new %d at %d"}\n' % (i, at) for i in range(added)]
    source.write_bytes(b"".join(lines))


with scratch(sys.argv[1]) as text:
    big = write_texts("big.jsonl", repeated(text), 1e9)
    took = cold_medians({name: partial(prepare, name, GPT2) for name in convert(big)}, 3)
    table("1 GB as", "`prepare`", "Of JSON Lines")
    for name, seconds in took.items():
        row(name.removeprefix("big"), f"{seconds:.1f} s", f"{seconds / took[str(big)]:.2f}")

    table("Then", "`prepare`", "Documents tokenized")
    forget()
    prepare(big, GPT2)
    unchanged = statistics.median(prepare(big, GPT2).seconds for _ in range(5))
    row("nothing changed", f"{unchanged:.2f} s", "none")
    for what, change in {
        "the file touched": big.touch,
        "212 records appended": partial(edit, big, 1, 212, 0),
        "1 record inserted at the start": partial(edit, big, 0, 1, 0),
        "1 record edited in the middle": partial(edit, big, 0.5, 1, 1),
        "1,000 records removed": partial(edit, big, 0.3, 0, 1000),
    }.items():
        change()
        done = prepare(big, GPT2)
        report = json.loads(done.out)
        row(
            what,
            f"{done.seconds:.2f} s",
            f"{report['documents_tokenized'] / report['documents']:.1%}",
        )
