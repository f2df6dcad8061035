"""The students' job: from raw Turkish to a model in use, beside what one would do otherwise.

    python -m benchmarks.jobs.students TURKISH DATA WORK [PATTERN]...

Each path gets 20 minutes of one core, from the text to a saved model. DATA is the folder of public
data that benchmarks/README.md lists. Finished jobs are kept in WORK. With patterns such as
"scratch*", only those jobs are run, and the table shows what there is so far.
"""

import sys
from pathlib import Path

import torch

from benchmarks.harness import program, row, table
from benchmarks.jobs import encoders
from benchmarks.jobs.encoders import cell, command, found, scores
from benchmarks.jobs.search import MINILM
from corpusmill._device.devices import likely_precision

SECONDS = 1200
OURS = {"scratch": ("--model", "bert"), "transfer": ("--transfer", MINILM)}
SCRATCH_RIVALS = {f"trainer-{lr}": (lr,) for lr in ("7e-4", "1.5e-3", "3e-3")}
RIVALS = SCRATCH_RIVALS | {"trainer-minilm": ("5e-5", MINILM)}  # That is `Trainer`'s default.


def training_jobs() -> dict[str, list]:
    precision = likely_precision(torch.device("cpu"))
    pretrain = "pretrain", "clean.jsonl", "--budget", f"{SECONDS}s"
    rival = *program("jobs.students_rival"), "clean.jsonl"
    ours = {name: command(*pretrain, *own, "--out", name) for name, own in OURS.items()}
    return ours | {name: [*rival, name, SECONDS, precision, *own] for name, own in RIVALS.items()}


def best_scratch_rival() -> str:
    def bits_per_byte(name: str) -> float:
        return scores(f"{name}-eval", "text").get("bits_per_byte", float("inf"))

    return min(SCRATCH_RIVALS, key=bits_per_byte)


def print_table() -> None:
    table("Path", "Seconds", *encoders.TITLES, "Search", "with BM25")
    for name in (*OURS, *RIVALS, "minilm"):
        search = scores(f"{name}-search", "test")
        ranks = (cell(search, key, ".3f") for key in ("mrr", "hybrid_mrr"))
        row(name, cell(found(name), "seconds", ".0f"), *encoders.cells_of(name), *ranks)
    keys = {"scratch-sib0": "baseline", "scratch-ner": "baseline_f1"}
    counted = (cell(found(job), key, ".1f", 100) for job, key in keys.items())
    unigram = cell(scores("scratch-eval", "text"), "unigram_bits_per_byte", ".2f")
    bm25 = cell(scores("scratch-search", "test"), "baseline", ".3f")
    row("counting words", *[""] * 4, unigram, "", *counted, bm25, "")


def main(turkish: str, data: str, work: str, *patterns: str) -> None:
    data = Path(data).absolute()
    encoders.enter(work, Path(turkish).absolute(), data)
    encoders.run_all(trained := training_jobs(), patterns)
    language = {f"{name}-eval": encoders.language_job(name, data, 1000, 50) for name in trained}
    encoders.run_all(language, patterns)
    tasks = {}
    for name in (*OURS, best_scratch_rival(), "trainer-minilm", "minilm"):
        model = MINILM if name == "minilm" else name
        tasks |= encoders.task_jobs(name, model, data)
        tasks[f"{name}-search"] = command("eval", model, "--test", "xquad.csv")
    encoders.run_all(tasks, patterns)
    print_table()


if __name__ == "__main__":
    main(*sys.argv[1:])
