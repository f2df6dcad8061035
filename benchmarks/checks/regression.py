"""`regression.py TEXT OTHER_CHECKOUT [--no-training]`: this checkout beside another.

Both run in this environment, in turns. They must give the same corpus, selection, export
and weights, and the ratio of their times is printed: below 1, this checkout is faster.
"""

import compileall
import hashlib
import json
import shutil
import statistics
import sys
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import BERT, CORPUSMILL, GPT2, ROOT, forget, run, scratch

ROUNDS, TRAINING_ROUNDS = 7, 3
TRAIN = ("--size", "tiny", "--steps", 20, "--precision", "fp32", "--out", "out", "--json")


def corpusmill(checkout, *arguments):
    return run("env", f"PYTHONPATH={checkout / 'src'}", *CORPUSMILL, *arguments)


def result_of(printed):
    """Return what must be equal: a fingerprint, or the hash of a model's or an export's data."""
    if not printed.startswith("{"):
        return None
    result = json.loads(printed)
    if "fingerprint" in result:
        return result["fingerprint"]
    files = sorted([*Path("out").glob("*.bin"), *Path("out").glob("model/model.safetensors")])
    assert files, f"Nothing to compare in {result}"
    return tuple(hashlib.sha256(path.read_bytes()).hexdigest() for path in files)


def step_seconds():
    """Return each step's time, if the command has trained. The first step also allocates."""
    path = Path("out/metrics.jsonl")
    lines = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
    return [(b["tokens"] - a["tokens"]) / b["tokens_per_second"] for a, b in pairwise(lines)]


def report(title, times):
    ours, theirs = map(statistics.median, times)
    print(f"{title}: {ours:.3f} s beside {theirs:.3f} s, ratio {ours / theirs:.2f}", flush=True)


def compare(title, checkouts, *arguments, rounds=ROUNDS, fresh=()):
    """The folders in `fresh` are caches, which every run must fill again."""
    times, steps, results = [[], []], [[], []], set()
    for turn in range(rounds):
        for side in (turn % 2, 1 - turn % 2):  # Neither always goes first.
            for folder in fresh:
                shutil.rmtree(folder, ignore_errors=True)
            forget()
            measured = corpusmill(checkouts[side], *arguments)
            times[side].append(measured.seconds)
            steps[side] += step_seconds()
            results.add(result_of(measured.out))
    if len(results) > 1:
        sys.exit(f"{title}: the results differ: {results}")
    report(title, times)
    if all(steps):
        report(f"{title}, a step", steps)


def main(source, other, *flags):
    checkouts = ROOT, Path(other).absolute()
    compileall.compile_dir(checkouts[1] / "src", quiet=1)
    with scratch(source) as text:
        compare("--help", checkouts, "--help")
        for family, tokenizer in (("gpt2", GPT2), ("bert", BERT)):
            prepare = ("prepare", text, "--tokenizer", tokenizer, "--json", "--out")
            compare(f"prepare, {family}", checkouts, *prepare, "out")
            corpusmill(checkouts[1], *prepare, family)
            compare(f"prepare again, {family}", checkouts, *prepare, family)
        to_out = ("--json", "--out", "out")
        curate = ("curate", "gpt2", "--near-duplicates", "--rules", *to_out)
        compare("curate", checkouts, *curate, fresh=["gpt2/attributes", "gpt2/curation"])
        compare("export, megatron", checkouts, "export", "gpt2", "--format", "megatron", *to_out)
        export = ("export", "gpt2", "--format", "hdf5", *to_out[1:])
        compare("export, hdf5", checkouts, *export, fresh=["gpt2/plans"])
        if "--no-training" in flags:
            return
        # With a small vocabulary, the time goes to the whole step and not just the output matrix.
        corpusmill(checkouts[1], "tokenizer", text, "--vocab-size", 8192, "--out", "own")
        corpusmill(checkouts[1], "prepare", text, "--tokenizer", "own", "--out", "corpus")
        for family in ("gpt2", "bert"):
            train = ("train", "corpus", "--model", family, *TRAIN)
            compare(f"train, {family}", checkouts, *train, rounds=TRAINING_ROUNDS)
        pretrain = ("pretrain", text, "--model", "bert", *TRAIN)
        compare("pretrain, bert", checkouts, *pretrain, rounds=TRAINING_ROUNDS)


if __name__ == "__main__":
    main(*sys.argv[1:])
