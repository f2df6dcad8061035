"""`speed.py TEXT`: prepare, whole process and cold, beside datasets.map and a bare loop."""

import sys
from functools import partial

from harness import BERT, GPT2, HERE, cold_medians, prepare, row, run, scratch, table
from huggingface_hub import hf_hub_download

with scratch(sys.argv[1]) as text:
    table(
        "Tokenizer", "`prepare`", "`datasets.map`", "Times faster", "Bare loop", "Of the bare loop"
    )
    for name in (GPT2, BERT):
        hf_hub_download(name, "tokenizer_config.json")
        rival = partial(run, sys.executable, HERE / "rivals.py")
        path = hf_hub_download(name, "tokenizer.json")
        quick = {"ours": partial(prepare, text, name), "bare": partial(rival, "bare", text, path)}
        took = cold_medians(quick, 9)
        took |= cold_medians({"datasets": partial(rival, "datasets", text, path)}, 1)
        ours, slow, bare = took["ours"], took["datasets"], took["bare"]
        row(
            name,
            f"{ours:.2f} s",
            f"{slow:.1f} s",
            f"{slow / ours:.1f}",
            f"{bare:.2f} s",
            f"{ours / bare:.2f}",
        )
