"""`cerebras.py TEXT` times the way from text to HDF5, beside `datasets.map` to blocks of ids.

Each time is that of a whole process, with nothing prepared before.
"""

import sys
from functools import partial
from pathlib import Path

import yaml
from huggingface_hub import hf_hub_download

from benchmarks.harness import (
    CORPUSMILL,
    GPT2,
    cold_medians,
    program,
    row,
    run,
    scratch,
    table,
)

HOOK = "cerebras.modelzoo.data_preparation.data_preprocessing.hooks:text_read_hook"


def cerebras(use_ftfy: bool, length: int = 1024) -> object:
    setup = {"data": {"type": "local", "source": "text.jsonl"}, "output_dir": "out"}
    processing = {"huggingface_tokenizer": GPT2, "max_seq_length": length, "use_ftfy": use_ftfy}
    processing |= {"read_hook": HOOK, "read_hook_kwargs": {"text_key": "text"}}
    config = {"setup": setup | {"mode": "pretraining"}, "processing": processing}
    Path("config.yaml").write_text(yaml.safe_dump(config))
    return run(*CORPUSMILL, "cerebras", "--config", "config.yaml")


with scratch(sys.argv[1]) as text:
    hf_hub_download(GPT2, "tokenizer_config.json")
    rival = (
        *program("preparing.rivals"),
        "blocks",
        text,
        hf_hub_download(GPT2, "tokenizer.json"),
    )
    rival_seconds = cold_medians({"map": partial(run, *rival)}, 1)["map"]
    took = cold_medians(
        {"ftfy off": partial(cerebras, False), "ftfy on": partial(cerebras, True)}, 3
    )
    took["Then another `max_seq_length`"] = cerebras(True, 2048).seconds
    table("Job", "`cerebras`", "`datasets.map`", "Times faster")
    for title, seconds in took.items():
        row(title, f"{seconds:.1f} s", f"{rival_seconds:.1f} s", f"{rival_seconds / seconds:.1f}")
