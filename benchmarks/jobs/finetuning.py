"""`finetuning.py DATA [CASE...]`: fine-tune with defaults, beside a plain `Trainer` script.

DATA is the folder of public data that benchmarks/README.md lists. The peer gets the epochs,
batch size, rate and precision that we chose. Our model is then scored again, in a `pipeline`.
"""

import json
import shutil
import sys
from pathlib import Path

from benchmarks.harness import CORPUSMILL, in_empty_folder, program, row, run, table
from benchmarks.jobs.trainer_finetuning import read_conllu, read_csv

MINILM, MBERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-multilingual-cased"
# Each case has a model, a task, and the files to train and to test on.
CASES = {
    "banking77": (MINILM, "classify", "classification/banking77-{}.csv", "train"),
    "sib200-tur": (MBERT, "classify", "classification/sib200-tur-{}.csv", "train"),
    "tr_boun": (MBERT, "tag", "tagging/tr_boun-ud-{}.conllu.zst", "dev"),
}


def pipeline_accuracy(model: str, task: str, test: Path) -> float:
    """Score a folder with nothing of ours. A word's tag is that of its first token."""
    import transformers

    if task == "classify":
        texts, labels = zip(*read_csv(test), strict=True)
        classify = transformers.pipeline("text-classification", model, device="cpu")
        guesses = classify(list(texts), truncation=True, batch_size=16)
        right = sum([g["label"]] == label for g, label in zip(guesses, labels, strict=True))
        return right / len(texts)
    tag = transformers.pipeline("token-classification", model, device="cpu")
    right = total = 0
    for words, tags in read_conllu(test):
        [tokens] = tag(words, is_split_into_words=True, ignore_labels=[])
        guesses = {token["start"]: token["entity"] for token in reversed(tokens)}
        start = 0
        for word, wanted in zip(words, tags, strict=True):
            right += guesses.get(start) == wanted
            start += len(word) + 1
        total += len(words)
    return right / total


def compare(data: Path, case: str) -> None:
    model, task, pattern, split = CASES[case]
    train, test = data / pattern.format(split), data / pattern.format("test")
    flags = ("--task", task, "--test", test, "--out", "out", "--json")
    ours = run(*CORPUSMILL, "finetune", model, train, *flags)
    result, state = json.loads(ours.out), json.loads(Path("out/corpusmill-run.json").read_text())
    recipe, precision = state["recipe"], state["choices"]["precision"]
    chosen = (result["epochs"], recipe["data"]["batch_size"], recipe["schedule"]["lr"], precision)
    peer = run(*program("jobs.trainer_finetuning"), model, train, test, task, *chosen)
    floors = json.loads((data / "reference/baselines.json").read_text())[case]
    row(
        case,
        "{} epochs, batch {}, rate {:g}, {}".format(*chosen),
        f"{result['accuracy']:.4f} ± {result['standard_error']:.4f}",
        f"{pipeline_accuracy(result['model'], task, test):.4f}",
        f"{result['floor']:.3f}",
        floors.get("tfidf_svm", ""),
        f"{json.loads(peer.out.splitlines()[-1])['accuracy']:.4f}",
        f"{ours.seconds:.0f} s",
        f"{peer.seconds:.0f} s",
        f"{peer.seconds / ours.seconds:.2f}",
    )
    for folder in ("out", "peer"):
        shutil.rmtree(folder)


def main(data: str, *cases: str) -> None:
    folder = Path(data).absolute()
    titles = ("Case", "Defaults", "Accuracy", "In a pipeline", "Floor", "TF-IDF")
    table(*titles, "Trainer's accuracy", "Our time", "Trainer's", "Speed-up")
    with in_empty_folder():
        for case in cases or CASES:
            compare(folder, case)


if __name__ == "__main__":
    main(*sys.argv[1:])
