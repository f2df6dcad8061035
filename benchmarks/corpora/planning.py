"""`planning.py TEXT` measures best-fit's padding, and the planning of ten million documents."""

import json
import shutil
import sys

from benchmarks.corpora.synthetic import write_index
from benchmarks.harness import GPT2, prepare, row, run, scratch, table

PLAN = (
    "import corpusmill, json, sys; "
    "rows = corpusmill.open(sys.argv[1]).rows(**json.loads(sys.argv[2])); "
    "print(json.dumps(rows.account))"
)

with scratch(sys.argv[1]) as text:
    prepare(text, GPT2)
    write_index("large", GPT2, 10_000_000, 500, 8000)
    write_index("marathon", GPT2, 6_100_000, 636, 4000)  # It has the 6.4B tokens of 35 GB.
    table("Corpus", "Documents", "Padding", "Planning", "Peak memory")
    best_fit = {"seq_len": 2048, "packing": "best-fit"}
    for title, folder, layout in (
        ("The text", "out", best_fit),
        ("A synthetic index", "large", best_fit),
        ("The same, with `dedupe`", "large", best_fit | {"dedupe": True}),
        ("One like that of 35 GB, end to end in rows of 128", "marathon", {"seq_len": 128}),
    ):
        results = []  # The first run is timed, and the second has its memory measured.
        for weigh in (False, True):
            shutil.rmtree(f"{folder}/plans", ignore_errors=True)
            results.append(run(sys.executable, "-c", PLAN, folder, json.dumps(layout), weigh=weigh))
        account = json.loads(results[0].out)
        padding = account["padding"] / (layout["seq_len"] * account["rows"])
        took, peak = f"{results[0].seconds:.1f} s", f"{results[1].peak / 1e6:.0f} MB"
        row(title, f"{account['documents']:,}", f"{padding:.2%}", took, peak)
