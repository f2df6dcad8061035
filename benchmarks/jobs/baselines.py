"""`baselines.py DATA WORK [baselines|numbers|labels|growth]...`: models beside their baselines.

DATA is the folder of public data that benchmarks/README.md lists. The runs stay in WORK, so a
second call only scores them. Each is scored again in a `pipeline`, with SciPy or scikit-learn.
"""

import csv
import json
import os
import sys
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from benchmarks.harness import CORPUSMILL, row, run, table

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write(name: str, rows: Iterator[dict[str, str]]) -> None:
    Path(name).write_text("".join(json.dumps(own) + "\n" for own in rows))


def finetune(model: str, train: object, test: object, out: str, *flags: object) -> dict:
    arguments = ("finetune", model, train, "--test", test, "--out", out, "--json", *flags)
    return json.loads(run(*CORPUSMILL, *arguments).out)


def baselines(data: Path) -> None:
    from corpusmill._base.console import Console
    from corpusmill._read.settings import ReadSettings
    from corpusmill._tasks.examples import Columns, count_labels
    from corpusmill._tasks.rules import TASKS

    table("Data", "Baseline", "Floor", "Seconds")
    for task, pattern in (
        ("classify", "classification/sib200-tur-{}.csv"),
        ("classify", "classification/atis-tur-{}.csv"),
        ("classify", "classification/banking77-{}.csv"),
        ("tag", "tagging/tr_atis-ud-{}.conllu.zst"),
        ("tag", "ner/tr_wiki-{}.conll.zst"),
    ):
        kind, how = TASKS[task], (Columns((), ""), ReadSettings(), Console(quiet=True))
        train, test = (
            kind.read(str(data / pattern.format(part)), *how).examples for part in ("train", "test")
        )
        unused = {"text_keys": [], "label_key": "", "epochs": 0, "max_length": 0}
        rules = kind(kind.objective(labels=list(count_labels(train)), **unused))
        began = time.perf_counter()  # The first row includes importing scikit-learn.
        guesses = rules.baseline(train, test)[1]
        seconds = time.perf_counter() - began
        scores = (rules.score(test, own).estimates for own in (guesses, rules.floor(train, test)))
        row(pattern, *(f"{own[rules.deciding.key].value:.1%}" for own in scores), f"{seconds:.1f}")


def numbers(data: Path) -> None:
    import transformers
    from scipy.stats import spearmanr

    train, test = (data / f"sts/stsb-captions-en-{part}.csv" for part in ("train", "test"))
    pairs = [{"text": own["sentence1"], "text_pair": own["sentence2"]} for own in read(test)]
    table("Seed", "Spearman", "In a pipeline", "Alternatives")
    for seed in range(3):
        result = finetune(MINILM, train, test, f"sts{seed}", "--seed", seed)
        guesses = transformers.pipeline("text-classification", result["model"])(pairs)
        again = spearmanr([x["score"] for x in guesses], [float(x["score"]) for x in read(test)])
        others = "; ".join(f"{x['name']} {x['spearman']:.3f}" for x in result["alternatives"])
        row(seed, f"{result['spearman']:.4f}", f"{again.statistic:.4f}", others)


def labels(data: Path) -> None:
    import transformers
    from sklearn.metrics import f1_score
    from sklearn.preprocessing import MultiLabelBinarizer

    train, test = (data / f"classification/atis-tur-{part}.csv" for part in ("train", "test"))
    result = finetune(MULTILINGUAL, train, test, "atis", "--task", "multilabel")
    pipeline = transformers.pipeline("text-classification", result["model"], top_k=None)
    guessed = [
        [x["label"] for x in guesses if x["score"] > 0.5]
        for guesses in pipeline([own["text"] for own in read(test)])
    ]
    true = [own["label"].split("+") for own in read(test)]
    as_rows = MultiLabelBinarizer().fit(true + guessed).transform
    again = f1_score(as_rows(true), as_rows(guessed), average="micro")
    table("F1", "In a pipeline", "Counting words", "Floor")
    row(*(f"{x:.4f}" for x in (result["f1"], again, result["baseline_f1"], result["floor_f1"])))


def growth(data: Path) -> None:
    """The models are small, so that their own time and memory hide nothing."""
    folder = data / "classification"
    write("queries.jsonl", iter(read(folder / "banking77-train.csv")[::5]))
    small = ("--size", "1x64", "--steps", 200, "--vocab-size", 1000, "--seq-len", 128)
    shape = ("--template", "{text}\n{category}", "--train-on", "category")
    run(*CORPUSMILL, "pretrain", "queries.jsonl", "--model", "gpt2", *small, *shape, "--out", "gpt")
    run(*CORPUSMILL, "finetune", "gpt", "queries.jsonl", "--epochs", 2, "--out", "labeller")
    table("Model", "Records", "Seconds", "Peak memory")
    for model in ("labeller", "gpt"):
        for count in (20, 2000, 20_000):
            rows = enumerate(islice(cycle(read(folder / "banking77-test.csv")), count))
            write("test.jsonl", (own | {"text": f"{n}. {own['text']}"} for n, own in rows))
            measured = run(*CORPUSMILL, "eval", model, "--test", "test.jsonl", weigh=True)
            row(model, f"{count:,}", f"{measured.seconds:.1f}", f"{measured.peak / 1e6:.0f} MB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (baselines, numbers, labels, growth)}
    public = Path(sys.argv[1]).absolute()
    os.makedirs(sys.argv[2], exist_ok=True)
    os.chdir(sys.argv[2])
    for name in sys.argv[3:] or parts:
        parts[name](public)
