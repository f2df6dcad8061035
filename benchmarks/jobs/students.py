"""The students' job: from Turkish text to four scored models, beside the usual Hugging Face path.

    python -m benchmarks.jobs.students TURKISH DATA WORK [SECONDS] [CORES]

BERT and GPT-2 each get SECONDS (1,200) from the raw text to a saved model, on each path. Longformer
and BigBird are grown from our BERT in a tenth of that. Each job is pinned to CORES (1) cores of its
own, and as many jobs as fit run side by side. DATA is the folder of public data that README.md in
this folder lists. Finished jobs are kept in WORK, so the script can be run again after a kill.
"""

import json
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import torch
from backports import zstd

import corpusmill
from benchmarks import harness
from benchmarks.harness import CORPUSMILL, program, row, table
from corpusmill._device.devices import likely_precision

HELD_OUT = 150


def run_all(jobs: dict[str, list], cores: int) -> dict[str, dict]:
    """Return what each job prints last, with its seconds."""
    available, free = sorted(os.sched_getaffinity(0)), SimpleQueue()
    for first in range(0, len(available) - cores + 1, cores):
        free.put(",".join(map(str, available[first : first + cores])))

    def run(name: str) -> dict:
        kept = Path(f"{name}.json")
        if not kept.exists():
            own = free.get()
            pinned = ["env", f"OMP_NUM_THREADS={cores}", "taskset", "--cpu-list", own]
            try:
                done = harness.run(*pinned, *jobs[name])
            finally:
                free.put(own)
            result = json.loads(done.out.splitlines()[-1])
            kept.write_text(json.dumps(result | {"seconds": done.seconds}))
        return json.loads(kept.read_text())

    with ThreadPoolExecutor(free.qsize()) as pool:
        return dict(zip(jobs, pool.map(run, jobs), strict=True))


def write_texts(source: Path, test_sets: list[Path]) -> None:
    """Hold some documents out. The other path cannot exclude test sets, so that is done for it."""
    with zstd.open(source, "rb") if source.suffix == ".zst" else source.open("rb") as file:
        texts = [json.loads(line)["text"] for line in file]
    random.Random(0).shuffle(texts)
    harness.write_texts("held-out.jsonl", iter(texts[:HELD_OUT]), 1e12)
    harness.write_texts("text.jsonl", iter(texts[HELD_OUT:]), 1e12)
    corpus = corpusmill.prepare("text.jsonl", harness.GPT2, "scratch", quiet=True)
    corpusmill.curate(corpus, "scratch-kept", exclude=test_sets, quiet=True)
    with open("scratch-kept/dropped.jsonl") as lines:
        dropped = {json.loads(line)["line"] for line in lines}
    clean = (text for line, text in enumerate(texts[HELD_OUT:], start=1) if line not in dropped)
    harness.write_texts("clean.jsonl", clean, 1e12)


def main(source: str, data: str, work: str, seconds: str = "1200", cores: str = "1") -> None:
    source, data, cores = Path(source).absolute(), Path(data).absolute(), int(cores)
    pairs = data / "pairs/turblimp-16x100"
    tags, test_tags = (data / f"tagging/tr_boun-ud-{part}.conllu.zst" for part in ("dev", "test"))
    os.makedirs(work, exist_ok=True)
    os.chdir(work)
    os.environ |= {"CORPUSMILL_CACHE": os.path.abspath("cache"), "HF_DATASETS_CACHE": "datasets"}
    if not Path("clean.jsonl").exists():
        write_texts(source, [pairs, test_tags])

    jobs, precision = {}, likely_precision(torch.device("cpu"))
    for family in ("bert", "gpt2"):
        flags = ["--exclude", pairs, "--exclude", test_tags, "--budget", f"{seconds}s", "--json"]
        jobs[family] = [
            *CORPUSMILL,
            "pretrain",
            "text.jsonl",
            "--model",
            family,
            "--out",
            family,
            *flags,
        ]
        rival = [*program("jobs.students_rival"), "clean.jsonl", family]
        jobs[f"rival-{family}"] = [*rival, f"rival-{family}", seconds, precision]
    for family in ("longformer", "bigbird"):
        flags = ["--model", family, "--init", "bert", "--budget", f"{float(seconds) / 10:g}s"]
        jobs[family] = [*CORPUSMILL, "train", "bert/selection", *flags, "--out", family, "--json"]
    trained = run_all(dict(list(jobs.items())[:4]), cores)
    trained |= run_all(dict(list(jobs.items())[4:]), cores)

    scoring = {}
    for name in trained:
        flags = ["--text", "held-out.jsonl", "--pairs", pairs, "--seq-len", 128, "--json"]
        scoring[f"{name}-eval"] = [*CORPUSMILL, "eval", name, *flags]
        flags = ["--test", test_tags, "--out", f"{name}-tagger", "--json"]
        scoring[f"{name}-tags"] = [*CORPUSMILL, "finetune", name, tags, "--task", "tag", *flags]
    scores = run_all(scoring, cores)

    table(
        "Model",
        "Parameters",
        "Tokens",
        "Time",
        "Bits per byte",
        "Floor",
        "TurBLiMP",
        "Tags",
        "Floor",
    )
    for name, run in trained.items():
        (scored,), tagged = scores[f"{name}-eval"]["models"], scores[f"{name}-tags"]
        (text,), (grammar,) = scored["text"], scored["pairs"]
        row(
            *(name, f"{run['parameters'] / 1e6:.1f}M", f"{run['tokens'] / 1e6:.1f}M"),
            f"{run['seconds']:.0f} s",
            f"{text['bits_per_byte']:.3f} ± {text['standard_error']:.3f}",
            f"{text['unigram_bits_per_byte']:.3f}",
            *(f"{s['accuracy']:.1%} ± {100 * s['standard_error']:.1f}" for s in (grammar, tagged)),
            f"{tagged['floor']:.1%}",
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
