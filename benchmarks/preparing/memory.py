"""`memory.py TEXT`: the peak memory of all processes together, and the time, under a --memory."""

import sys
from itertools import islice
from pathlib import Path

from benchmarks.harness import (
    BERT,
    CORPUSMILL,
    GPT2,
    Measured,
    forget,
    new_words,
    prepare,
    repeated,
    row,
    run,
    scratch,
    table,
    write_texts,
)


def report(job: str, what: str, memory: str, done: Measured) -> None:
    row(job, what, memory, f"{done.peak / 1e6:.0f} MB", f"{done.seconds:.1f} s")
    if done.peak > int(memory.removesuffix("GB")) * 1e9:
        sys.exit("That is more than --memory allows.")
    forget()


with scratch(sys.argv[1]) as text:
    inputs = {
        "the text": text,
        "1 GB of it": write_texts("big.jsonl", repeated(text), 1e9),
        "100 MB of new words": write_texts("new.jsonl", new_words(), 1e8),
        "1 GB of new words": write_texts("big-new.jsonl", new_words(), 1e9),
    }
    table("Job", "Input", "`--memory`", "Peak", "Time")
    for name in (GPT2, BERT):
        for what, path in inputs.items():
            report(name, what, "1GB", prepare(path, name, "--memory", "1GB", weigh=True))

    Path("files").mkdir()
    for number, document in enumerate(islice(repeated(text), 100_000)):
        Path(f"files/{number}.txt").write_text(document[:1000], encoding="utf-8")
    report(GPT2, "100,000 files", "1GB", prepare("files", GPT2, "--memory", "1GB", weigh=True))

    one = write_texts(
        "one.jsonl", iter(["\n".join(islice(repeated(text), 40_000))[:200_000_000]]), 0
    )
    flags = ("--memory", "5GB", "--max-record-size", "250MB")
    report(GPT2, "one document of 200 MB", "5GB", prepare(one, GPT2, *flags, weigh=True))

    for name in ("FacebookAI/xlm-roberta-base", "google-t5/t5-small"):
        for what in ("the text", "100 MB of new words"):
            report(name, what, "1GB", prepare(inputs[what], name, "--memory", "1GB", weigh=True))

    for kind in ("bpe", "wordpiece", "unigram"):
        for what in ("the text", "100 MB of new words"):
            flags = ("--kind", kind, "--memory", "1GB", "--out", "out")
            report(
                f"`tokenizer`, {kind}",
                what,
                "1GB",
                run(*CORPUSMILL, "tokenizer", inputs[what], *flags, weigh=True),
            )
