"""This checkout beside an earlier one: python regression.py TEXT OTHER_CHECKOUT [--no-training]

Both run in this environment, in turns. They must give the same corpus and the same weights, and
the ratio of their times is printed: below 1, this checkout is faster.
"""

import compileall
import hashlib
import json
import statistics
import sys
from pathlib import Path

from harness import BERT, CORPUSMILL, GPT2, HERE, forget, run, scratch

ROUNDS, TRAINING_ROUNDS = 7, 3
TRAIN = ("--size", "tiny", "--steps", 20, "--precision", "fp32", "--out", "out", "--json")
CLASSIC = ("--recipe", "classic", "--kernels", "reference")


def corpusmill(checkout, *arguments):
    return run("env", f"PYTHONPATH={checkout / 'src'}", *CORPUSMILL, *arguments)


def result_of(printed):
    """Return what must be equal: a corpus's fingerprint, or the hash of a model's weights."""
    if not printed.startswith("{"):
        return None
    result = json.loads(printed)
    if "fingerprint" in result:
        return result["fingerprint"]
    return hashlib.sha256(Path(result["model"], "model.safetensors").read_bytes()).hexdigest()


def compare(title, checkouts, *arguments, rounds=ROUNDS, only_here=()):
    times, results = [[], []], set()
    for turn in range(rounds):
        for side in (turn % 2, 1 - turn % 2):  # Neither always goes first.
            forget()
            measured = corpusmill(checkouts[side], *arguments, *(() if side else only_here))
            times[side].append(measured.seconds)
            results.add(result_of(measured.out))
    if len(results) > 1:
        sys.exit(f"{title}: the results differ: {results}")
    ours, theirs = map(statistics.median, times)
    print(f"{title}: {ours:.2f} s beside {theirs:.2f} s, ratio {ours / theirs:.2f}", flush=True)


def main(source, other, *flags):
    checkouts = HERE.parent, Path(other).absolute()
    compileall.compile_dir(checkouts[1] / "src", quiet=1)
    with scratch(source) as text:
        compare("--help", checkouts, "--help")
        for family, tokenizer in (("gpt2", GPT2), ("bert", BERT)):
            prepare = ("prepare", text, "--tokenizer", tokenizer, "--json", "--out")
            compare(f"prepare, {family}", checkouts, *prepare, "out")
            corpusmill(checkouts[1], *prepare, family)
            compare(f"prepare again, {family}", checkouts, *prepare, family)
        if "--no-training" in flags:
            return
        # With a small vocabulary, the time goes to the whole step and not just the output matrix.
        corpusmill(checkouts[1], "tokenizer", text, "--vocab-size", 8192, "--out", "own")
        corpusmill(checkouts[1], "prepare", text, "--tokenizer", "own", "--out", "corpus")
        # A checkout without --recipe trains as the classic one does.
        has_recipes = "--recipe" in corpusmill(checkouts[1], "train", "--help").out
        alike = {"rounds": TRAINING_ROUNDS, "only_here": () if has_recipes else CLASSIC}
        for family in ("gpt2", "bert"):
            train = ("train", "corpus", "--model", family, *TRAIN)
            compare(f"train, {family}", checkouts, *train, **alike)
        pretrain = ("pretrain", text, "--model", "bert", *TRAIN)
        compare("pretrain, bert", checkouts, *pretrain, **alike)


if __name__ == "__main__":
    main(*sys.argv[1:])
