"""What `students` and `transfer` share: their text, jobs on a core each, and an encoder's scores.

    python -m benchmarks.jobs.encoders MODEL CSV

Run by itself, it prints how many of the file's sentences the model reads in a second.
"""

import csv
import json
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from queue import SimpleQueue
from statistics import fmean

import torch
import transformers
from backports import zstd

import corpusmill
from benchmarks import harness
from benchmarks.harness import CORPUSMILL, program
from benchmarks.jobs.search import questions, write_csv

HELD_OUT, SEEDS = 150, range(3)
PAIRS, TOPICS, ENTITIES = "pairs/turblimp-16x100", "classification/sib200-tur", "ner/tr_wiki"


def command(*args: object) -> list:
    return [*CORPUSMILL, *args, "--json"]


def run_all(jobs: dict[str, list], patterns: tuple[str, ...]) -> None:
    """Give each job that matches a core. What it prints last is kept, with its seconds."""
    free = SimpleQueue()
    for core in os.sched_getaffinity(0):
        free.put(core)

    def run(name: str) -> None:
        if found(name) or not any(fnmatch(name, pattern) for pattern in patterns or ["*"]):
            return
        core = free.get()
        try:
            done = harness.run("env", "OMP_NUM_THREADS=1", "taskset", "-c", core, *jobs[name])
        finally:
            free.put(core)
        result = json.loads(done.out.splitlines()[-1])
        Path(f"{name}.json").write_text(json.dumps(result | {"seconds": done.seconds}))

    with ThreadPoolExecutor(free.qsize()) as pool:
        list(pool.map(run, jobs))


def enter(work: str, turkish: Path, data: Path) -> None:
    """Work in this folder, on a text without the test sets and without some held-out documents."""
    os.makedirs(work, exist_ok=True)
    os.chdir(work)
    os.environ |= {"CORPUSMILL_CACHE": os.path.abspath("cache"), "HF_DATASETS_CACHE": "datasets"}
    if Path("clean.jsonl").exists():
        return
    write_csv("xquad.csv", questions([data / "qa/xquad.tr.json.zst"]))
    with zstd.open(turkish) as file:
        texts = [x["text"] for x in map(json.loads, file) if not x["source"].startswith("xquad")]
    random.Random(0).shuffle(texts)
    harness.write_texts("held-out.jsonl", iter(texts[:HELD_OUT]), 1e12)
    harness.write_texts("text.jsonl", iter(texts[HELD_OUT:]), 1e12)
    tests = [data / name for name in (PAIRS, f"{TOPICS}-test.csv", f"{ENTITIES}-test.conll.zst")]
    corpus = corpusmill.prepare("text.jsonl", harness.GPT2, "all-text", quiet=True)
    corpusmill.curate(corpus, "kept", exclude=tests, quiet=True)
    with open("kept/dropped.jsonl") as lines:
        dropped = {json.loads(line)["line"] for line in lines}
    clean = (text for line, text in enumerate(texts[HELD_OUT:], start=1) if line not in dropped)
    harness.write_texts("clean.jsonl", clean, 1e12)


def language_job(model: str, data: Path, tokens: int, pairs_of_a_kind: int) -> list:
    text = "--text", "held-out.jsonl", "--seq-len", 64, "--sample", tokens
    return command("eval", model, *text, "--pairs", data / PAIRS, "--limit", pairs_of_a_kind)


def task_jobs(name: str, model: str, data: Path) -> dict[str, list]:
    topics, entities = data / TOPICS, data / ENTITIES
    jobs = {f"{name}-speed": [*program("jobs.encoders"), model, f"{topics}-test.csv"]}
    flags = ["--test", f"{entities}-test.conll.zst", "--out", f"{name}-ner"]
    jobs[f"{name}-ner"] = command("finetune", model, f"{entities}-dev.conll.zst", *flags)
    for seed in SEEDS:
        flags = ["--test", f"{topics}-test.csv", "--seed", seed, "--out", f"{name}-sib{seed}"]
        jobs[f"{name}-sib{seed}"] = command("finetune", model, f"{topics}-train.csv", *flags)
    return jobs


def found(name: str) -> dict:
    path = Path(f"{name}.json")
    return json.loads(path.read_text()) if path.exists() else {}


def scores(name: str, kind: str) -> dict:
    return found(name)["models"][0][kind][0] if found(name) else {}


def cell(result: dict, key: str, form: str, scale: float = 1) -> str:
    return format(result[key] * scale, form) if key in result else ""


TITLES = ("Parameters", "Tokens", "Sentences/s", "Bits per byte", "Grammar", "Topics", "Entities")


def cells_of(name: str) -> list[str]:
    run, timed = found(name), found(f"{name}-speed")
    topics = [100 * x["accuracy"] for seed in SEEDS if (x := found(f"{name}-sib{seed}"))]
    return [
        cell(timed, "parameters", ".1f", 1e-6),
        cell(run, "tokens", ".2f", 1e-6),
        cell(timed, "sentences_per_second", ".0f"),
        cell(scores(f"{name}-eval", "text"), "bits_per_byte", ".2f"),
        cell(scores(f"{name}-eval", "pairs"), "accuracy", ".1f", 100),
        f"{fmean(topics):.1f} ({', '.join(f'{x:.1f}' for x in topics)})" if topics else "",
        cell(found(f"{name}-ner"), "f1", ".1f", 100),
    ]


@torch.no_grad()
def speed(model: str, file: str) -> None:
    """Print how many sentences a second the model reads in fp32, below any head."""
    with open(file, encoding="utf-8") as rows:
        texts = sorted((record["text"] for record in csv.DictReader(rows)), key=len)
    folder = f"{model}/model" if os.path.isdir(f"{model}/model") else model
    encoder = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    encoder(**tokenizer(texts[:8], padding=True, return_tensors="pt"))
    began = time.perf_counter()
    for start in range(0, len(texts), 16):
        encoder(**tokenizer(texts[start : start + 16], padding=True, return_tensors="pt"))
    rate = len(texts) / (time.perf_counter() - began)
    print(json.dumps({"sentences_per_second": rate, "parameters": encoder.num_parameters()}))


if __name__ == "__main__":
    speed(*sys.argv[1:])
