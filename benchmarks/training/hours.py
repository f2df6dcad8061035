"""`hours.py TEXT WORK PART...`: what a length of time buys. WORK is that of `recipes.py`.

The parts are trainer=bert and trainer=gpt2, budget, budget=SIZE for a size to set beside it, and
stories.
"""

import csv
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import corpusmill
from benchmarks.harness import CORPUSMILL, program, row, run, scratch, table
from benchmarks.training.recipes import Bench
from corpusmill._train.starts import FreshStarter

PEER_SECONDS = 150
PEER_RATES = {"bert": (5e-4, 1.5e-3, 4e-3), "gpt2": (1e-3, 3e-3, 8e-3)}
BUDGET_SECONDS, KILLED_AFTER = 600, (170, 200)
STORIES, STORY_LENGTH = 120, 1200


def trainer(bench: Bench, model: str) -> None:
    """Find ever longer runs of ours, until one is as good as the peer's best."""
    corpus = bench.corpus(model)

    def ours(tokens: int) -> tuple[float, float]:
        """Finding the initial weights counts as training, since it reads the text."""
        starting, start = [], FreshStarter.set_weights

        def timed(*arguments: object) -> None:
            began = time.perf_counter()
            start(*arguments)
            starting.append(time.perf_counter() - began)

        with mock.patch.object(FreshStarter, "set_weights", timed):
            options = {"size": "tiny", "tokens": tokens, "quiet": True}
            result = corpusmill.train(corpus, model, f"{tokens}", **options)
        lines = list(map(json.loads, Path(f"{tokens}/metrics.jsonl").read_text().splitlines()))
        seconds = sum(lines[0]["tokens"] / line["tokens_per_second"] for line in lines)
        return result["val_loss"], seconds + sum(starting)

    tokens = 10_000
    loss, seconds = ours(tokens)
    table(model, "Tokens", "Seconds of steps", "Validation loss")
    peers = []
    for lr in PEER_RATES[model]:
        script = program("training.trainer_pretraining")
        peer = run(*script, corpus, tokens, lr, PEER_SECONDS).out
        peers.append(json.loads(peer.splitlines()[-1]))
        row(f"`Trainer` at {lr:g}", peers[-1]["tokens"], PEER_SECONDS, f"{peers[-1]['loss']:.3f}")
    while loss > min(peer["loss"] for peer in peers):
        tokens = round(tokens * 1.4)
        loss, seconds = ours(tokens)
    row("`train`", tokens, f"{seconds:.1f}", f"{loss:.3f}")


def budget(bench: Bench, size: str = "") -> None:
    """Every size is killed twice, so that all have the same time for their steps."""
    command = [*CORPUSMILL, "train", bench.corpus("bert"), "--model", "bert", "--out", "run"]
    command += ["--budget", f"{BUDGET_SECONDS}s", "--json", *(("--size", size) if size else ())]
    began = time.perf_counter()
    for seconds in KILLED_AFTER:
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            time.sleep(seconds)
            process.kill()
    result = json.loads(run(*command).out)
    seconds = time.perf_counter() - began
    table("Size", "Parameters", "Tokens", "Seconds", "Validation loss")
    name = size or f"{result['size']}, chosen"
    row(name, result["parameters"], result["tokens"], f"{seconds:.0f}", f"{result['val_loss']:.3f}")
    shutil.rmtree("run")


def stories(text: Path) -> None:
    """The stories are the beginnings of the text's first documents from books."""
    records = map(json.loads, text.read_text("utf-8").splitlines())
    books = [each["text"] for each in records if each["source"].startswith("standard-ebooks")]
    with open("stories.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text"], *([book[:STORY_LENGTH]] for book in books[:STORIES])])
    flags = ("--init", "distilbert/distilgpt2", "--out", "stories", "--json")
    done = run(*CORPUSMILL, "pretrain", "stories.csv", *flags)
    result = json.loads(done.out)
    table("Steps", "Best step", "Held-out loss at first", "At the end", "Seconds")
    losses = (f"{result[name]:.3f}" for name in ("initial_val_loss", "val_loss"))
    row(result["steps"], result["best_step"], *losses, f"{done.seconds:.0f}")


def main(source: str, work: str, *parts: str) -> None:
    bench = Bench(Path(source).absolute(), Path(work).absolute(), seed=0)
    for part in parts:
        name, *arguments = part.split("=")
        with scratch(str(bench.text)) as text:
            if name == "stories":
                stories(text)
            else:
                {"trainer": trainer, "budget": budget}[name](bench, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
