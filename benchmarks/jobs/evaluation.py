"""`evaluation.py DATA TEXT LM_EVAL [PART...]`: check `eval` by references, time and weigh it.

DATA is the folder of public data that benchmarks/README.md lists, TEXT a JSON Lines file of
10 MB or more, and LM_EVAL the `lm_eval` program. The parts are references, speed and memory.
"""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import yaml

from benchmarks.harness import (
    CORPUSMILL,
    GPT2,
    cold_medians,
    row,
    run,
    scratch,
    table,
    texts_in,
    write_texts,
)

DISTILBERT = "distilbert/distilbert-base-uncased"
PAIRS = "pairs/blimp-5x100"
PEER_BATCH_SIZES = (16, 64)
ROUNDS = 3


def lines_of(path: Path | str) -> list[dict]:
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def evaluate(model: str, *flags: object) -> dict:
    return json.loads(run(*CORPUSMILL, "eval", model, "--json", *flags).out)["models"][0]


def largest_gap(found: list[float], wanted: list[float]) -> str:
    return f"{max(abs(a - b) for a, b in zip(found, wanted, strict=True)):.5f}"


def references(data: Path) -> None:
    """Print the largest difference from the reference values, at several batch sizes."""
    reference = data / "reference"
    sentences = lines_of(reference / "gpt2-blimp-scores.jsonl")
    sentences.sort(key=lambda line: (line["UID"], int(line["pairID"])))
    masked = lines_of(reference / "distilbert-pll.jsonl")
    pairs = (json.dumps({"good": line["text"], "bad": "No."}) + "\n" for line in masked)
    Path("masked.jsonl").write_text("".join(pairs))
    text = reference / "bpb-english.jsonl"
    of_text = json.loads((reference / "gpt2.json").read_text())["bits_per_byte"][text.name]

    table("Batch size", "GPT-2, bits per byte", "GPT-2, 1,000 sentences", "DistilBERT, 30")
    for size in ("default", 1, 7):
        flags = (
            "--details",
            "details.jsonl",
            *(() if size == "default" else ("--batch-size", size)),
        )
        [found] = evaluate(GPT2, "--text", text, "--pairs", data / PAIRS, *flags)["text"]
        causal = sorted(lines_of("details.jsonl"), key=lambda d: (d["paradigm"], d["line"]))
        evaluate(DISTILBERT, "--pairs", "masked.jsonl", *flags)
        row(
            size,
            largest_gap([found["bits_per_byte"]], [of_text["bits_per_byte"]]),
            largest_gap(
                [line[side] for line in causal for side in ("good_score", "bad_score")],
                [line[side] for line in sentences for side in ("good", "bad")],
            ),
            largest_gap(
                [line["good_score"] for line in lines_of("details.jsonl")],
                [line["within_word_l2r"] for line in masked],
            ),
        )


def speed(data: Path, lm_eval: str) -> None:
    """The peer gets BLiMP's own task on the same files, without its bootstrap and its space."""
    task = {
        "task": "pairs",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(data / PAIRS / "*.jsonl")},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "",
        "doc_to_target": 0,
        "doc_to_choice": "{{[sentence_good, sentence_bad]}}",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    Path("tasks").mkdir()
    Path("tasks/pairs.yaml").write_text(yaml.safe_dump(task))
    peer = (lm_eval, "--model", "hf", "--model_args", f"pretrained={GPT2},dtype=float32")
    peer += ("--tasks", "tasks/pairs.yaml", "--device", "cpu", "--output_path", "results")
    jobs = {"corpusmill": partial(run, *CORPUSMILL, "eval", GPT2, "--pairs", data / PAIRS)}
    for size in PEER_BATCH_SIZES:
        jobs[f"lm_eval, batch {size}"] = partial(run, *peer, "--batch_size", size)
    seconds = cold_medians(jobs, ROUNDS)
    results = json.loads(max(Path("results").glob("*/results*.json")).read_text())["results"]
    ours = evaluate(GPT2, "--pairs", data / PAIRS)["pairs"][0]["accuracy"]

    table("500 pairs, GPT-2", "Accuracy", "Whole process", "Our share of that")
    for name, time in seconds.items():
        accuracy = ours if name == "corpusmill" else results["pairs"]["acc,none"]
        row(name, f"{accuracy:.3f}", f"{time:.1f} s", f"{seconds['corpusmill'] / time:.2f}")


def memory(text: Path) -> None:
    """The models are tiny, so that their own memory hides nothing."""
    files = [write_texts(f"{size}MB.jsonl", texts_in(text), size * 1e6) for size in (1, 10)]
    table("Model", *(f"Peak on {file.stem}" for file in files), "Ratio")
    for model in ("gpt2", "bert"):
        flags = ("--model", model, "--size", "tiny", "--seq-len", 128, "--vocab-size", 2048)
        run(*CORPUSMILL, "pretrain", files[0], *flags, "--steps", 1, "--out", model)
        small, large = (
            run(*CORPUSMILL, "eval", model, "--text", file, weigh=True).peak for file in files
        )
        row(model, f"{small / 1e6:.0f} MB", f"{large / 1e6:.0f} MB", f"{large / small:.2f}")


def main(data: str, source: str, lm_eval: str, *names: str) -> None:
    folder, program = Path(data).absolute(), str(Path(shutil.which(lm_eval) or lm_eval).absolute())
    with scratch(source) as text:
        parts = {
            "references": partial(references, folder),
            "speed": partial(speed, folder, program),
            "memory": partial(memory, text),
        }
        for name in names or parts:
            parts[name]()


if __name__ == "__main__":
    main(*sys.argv[1:])
