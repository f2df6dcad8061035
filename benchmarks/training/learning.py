"""`learning.py TEXT PART...`: what a `tiny` model learns from a number of tokens or seconds.

The parts are recipes=SEED, trainer=bert and trainer=gpt2, budget, budget=SIZE for a size to set
beside it, passes and stories.
"""

import csv
import json
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import corpusmill
from benchmarks.harness import CORPUSMILL, program, row, run, scratch, table, texts_in
from corpusmill._train.starts import FreshStarter

# Each model has its tokens under the tuned recipe, and under the classic one.
RECIPE_TOKENS = {"bert": ("2M", "20M"), "gpt2": ("2M", "6M")}
PEER_SECONDS = 150
PEER_RATES = {"bert": (5e-4, 1.5e-3, 4e-3), "gpt2": (1e-3, 3e-3, 8e-3)}
BUDGET_SECONDS, KILLED_AFTER = 600, (170, 200)
PASSES, DOCUMENTS, DOCUMENT_LENGTH = (4, 20), 3500, 450
STORIES, STORY_LENGTH = 120, 1200


def corpus_for(text: Path | list[dict], model: str, vocab_size: int = 8192) -> str:
    kind = "wordpiece" if model == "bert" else "bpe"
    corpusmill.train_tokenizer(text, kind, kind=kind, vocab_size=vocab_size, quiet=True)
    corpusmill.prepare(text, kind, f"{kind}-corpus", quiet=True)
    return f"{kind}-corpus"


def train(corpus: str, model: str, out: str, **options: object) -> float:
    return corpusmill.train(corpus, model, out, size="tiny", quiet=True, **options)["val_loss"]


def recipes(text: Path, seed: str = "0") -> None:
    table("Model", "Tuned: tokens", "Loss", "Classic: tokens", "Loss")
    for model, lengths in RECIPE_TOKENS.items():
        corpus, cells = corpus_for(text, model), []
        for recipe, tokens in zip(("tuned", "classic"), lengths, strict=True):
            options = {"recipe": recipe, "tokens": tokens, "seed": int(seed), "eval_every": 1000}
            cells += [tokens, f"{train(corpus, model, f'{model}-{recipe}', **options):.3f}"]
        row(model, *cells)


def trainer(text: Path, model: str) -> None:
    """Find ever longer runs of ours, until one is as good as the peer's best."""
    corpus = corpus_for(text, model)

    def ours(tokens: int) -> tuple[float, float]:
        """Finding the initial weights counts as training, since it reads the text."""
        starting, start = [], FreshStarter.set_weights

        def timed(*arguments: object) -> None:
            began = time.perf_counter()
            start(*arguments)
            starting.append(time.perf_counter() - began)

        with mock.patch.object(FreshStarter, "set_weights", timed):
            loss = train(corpus, model, f"{tokens}", tokens=tokens)
        lines = list(map(json.loads, Path(f"{tokens}/metrics.jsonl").read_text().splitlines()))
        seconds = sum(lines[0]["tokens"] / line["tokens_per_second"] for line in lines)
        return loss, seconds + sum(starting)

    tokens = 10_000
    loss, seconds = ours(tokens)
    table(model, "Tokens", "Seconds of steps", "Validation loss")
    peers = []
    for lr in PEER_RATES[model]:
        peer = run(*program("training.trainer_pretraining"), corpus, tokens, lr, PEER_SECONDS).out
        peers.append(json.loads(peer.splitlines()[-1]))
        row(f"`Trainer` at {lr:g}", peers[-1]["tokens"], PEER_SECONDS, f"{peers[-1]['loss']:.3f}")
    while loss > min(peer["loss"] for peer in peers):
        tokens = round(tokens * 1.4)
        loss, seconds = ours(tokens)
    row("`train`", tokens, f"{seconds:.1f}", f"{loss:.3f}")


def budget(text: Path, size: str = "") -> None:
    """Every size is killed twice, so that all have the same time for their steps."""
    command = [*CORPUSMILL, "train", corpus_for(text, "bert"), "--model", "bert", "--out", "run"]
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


def passes(text: Path) -> None:
    """The small corpus is the starts of evenly spaced documents."""
    texts = list(texts_in(text))
    some = (texts[number * len(texts) // DOCUMENTS] for number in range(DOCUMENTS))
    corpus = corpus_for([{"text": each[:DOCUMENT_LENGTH]} for each in some], "gpt2", 2000)
    table("Passes", "Tokens", "Validation loss at the end", "Lowest")
    for epochs in PASSES:
        logged: list[dict] = []
        options = {"epochs": epochs, "validation_fraction": 0.1, "callback": logged.append}
        train(corpus, "gpt2", f"run-{epochs}", **options)
        losses = [line["val_loss"] for line in logged if "val_loss" in line]
        row(epochs, f"{logged[-1]['tokens']:,}", f"{losses[-1]:.3f}", f"{min(losses):.3f}")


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


def main(source: str, *parts: str) -> None:
    known = {part.__name__: part for part in (recipes, trainer, budget, passes, stories)}
    for part in parts:
        name, *arguments = part.split("=")
        with scratch(source) as text:
            known[name](text, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
