"""`planning.py TEXT` measures best-fit's padding, and the planning of ten million documents."""

import json
import shutil
import sys

from harness import GPT2, prepare, row, run, scratch, table
from synthetic import write_index

PLAN = (
    "import corpusmill, json, sys; "
    "rows = corpusmill.open(sys.argv[1]).rows(2048, packing='best-fit', dedupe=len(sys.argv) > 2); "
    "print(json.dumps(rows.account))"
)

with scratch(sys.argv[1]) as text:
    prepare(text, GPT2)
    write_index("large", GPT2, 10_000_000, 500, 8000)
    table("Corpus", "Documents", "Padding", "Planning", "Peak memory")
    for title, *arguments in (
        ("The text", "out"),
        ("A synthetic index", "large"),
        ("The same, with `dedupe`", "large", "dedupe"),
    ):
        results = []  # The first run is timed, and the second has its memory measured.
        for weigh in (False, True):
            shutil.rmtree(f"{arguments[0]}/plans", ignore_errors=True)
            results.append(run(sys.executable, "-c", PLAN, *arguments, weigh=weigh))
        account = json.loads(results[0].out)
        padding = account["padding"] / (2048 * account["rows"])
        took, peak = f"{results[0].seconds:.1f} s", f"{results[1].peak / 1e6:.0f} MB"
        row(title, f"{account['documents']:,}", f"{padding:.2%}", took, peak)
