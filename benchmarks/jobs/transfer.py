"""What --transfer is worth, beside training from scratch and beside the source as it is.

    python -m benchmarks.jobs.transfer TURKISH ENGLISH DATA WORK [PATTERN]...

Each job has one core. DATA is the folder of public data that benchmarks/README.md lists.
Finished jobs are kept in WORK. With patterns such as "xlmr*", only those jobs are run, and the
tables show what there is so far.
"""

import json
import sys
from pathlib import Path

from backports import zstd

from benchmarks import harness
from benchmarks.harness import row, table
from benchmarks.jobs import encoders
from benchmarks.jobs.encoders import cell, command, found, scores
from corpusmill._run.folder import Run
from corpusmill._run.metrics import read_metrics, seconds_trained

XLMR, DECODER = "FacebookAI/xlm-roberta-base", "distilbert/distilgpt2"
ENCODERS = {"xlmr": [], "xlmr-cut": ["--size", "6x768"]}
# Scratch gets 3M tokens, and the token vectors this many.
FEWER_TOKENS = {"bert": "1.5M", "gpt2": "2.25M"}
KINDS = {"bert": "wordpiece", "gpt2": "bpe"}
DECODER_TOKENS, DECODER_SECONDS = "70k", "240s"


def encoder_jobs(data: Path) -> list[dict]:
    budget = ["clean.jsonl", "--budget", "1200s", "--transfer", XLMR]
    training = {n: command("pretrain", *budget, *own, "--out", n) for n, own in ENCODERS.items()}
    scoring = {}
    for name, model in {**{name: name for name in ENCODERS}, "source": XLMR}.items():
        scoring[f"{name}-eval"] = encoders.language_job(model, data, 600, 15)
        scoring |= encoders.task_jobs(name, model, data)
    return [training, scoring]


def vector_jobs() -> list[dict]:
    """The English runs have a seed and a source that nothing was tuned on."""
    stages: list[dict] = [{}, {}, {}]
    for language, text, seed in (("tr", "clean.jsonl", 0), ("en", "english.jsonl", 7)):
        for family, kind in KINDS.items():
            name = f"{language}-{family}"
            flags = ["--kind", kind, "--vocab-size", 8192, "--out", f"{name}-tokenizer"]
            stages[0][f"{name}-tokenizer"] = command("tokenizer", text, *flags)
            flags = ["--tokenizer", f"{name}-tokenizer", "--out", f"{name}-corpus"]
            stages[1][f"{name}-corpus"] = command("prepare", text, *flags)
            tiny = ["train", f"{name}-corpus", "--model", family, "--size", "tiny", "--seed", seed]
            starts = {
                "scratch": ["--tokens", "3M"],
                "vectors": ["--tokens", FEWER_TOKENS[family], "--transfer", XLMR],
            }
            for start, flags in starts.items():
                stages[2][f"{name}-{start}"] = command(*tiny, *flags, "--out", f"{name}-{start}")
    return stages


def decoder_jobs() -> list[dict]:
    old = ["--tokenizer", "decoder-tokenizer"]
    trimming = ["clean.jsonl", "--trim", DECODER, "--out", old[1]]
    transferred = ["--transfer", DECODER, "--tokens", DECODER_TOKENS, "--seq-len", 256]
    scratch = ["--model", "gpt2", "--vocab-size", 8192]
    runs = {
        "decoder-new": [*transferred, "--vocab-size", 8192],
        "decoder-old": [*transferred, *old],
        "decoder-scratch-tokens": [*scratch, "--size", "tiny", "--tokens", DECODER_TOKENS],
        "decoder-scratch-time": [*scratch, "--budget", DECODER_SECONDS],
    }
    scored = ["--text", "held-out-start.jsonl", "--seq-len", 128]
    return [
        {"decoder-tokenizer": command("tokenizer", *trimming)},
        {
            name: command("pretrain", "clean.jsonl", *own, "--out", name)
            for name, own in runs.items()
        },
        {f"{name}-eval": command("eval", name, *scored) for name in runs}
        | {"decoder-source-eval": command("eval", DECODER, *scored)},
    ]


def write_inputs(english: Path) -> None:
    if not Path("english.jsonl").exists():
        with open("held-out.jsonl", encoding="utf-8") as lines:
            starts = (json.loads(line)["text"][:400] for line in lines)
            harness.write_texts("held-out-start.jsonl", starts, 1e12)
        with zstd.open(english, "rb") as lines:
            harness.write_texts("english.jsonl", (json.loads(x)["text"] for x in lines), 28e6)


def seconds_of_steps(folder: str) -> float:
    run = Run(folder)
    return seconds_trained(read_metrics(run), run.read_state().recipe)


def print_tables() -> None:
    table("Start", *encoders.TITLES)
    for name in (*ENCODERS, "source"):
        row(name, *encoders.cells_of(name))
    table("Model", "Scratch, 3M tokens", "Token vectors", "Their tokens")
    for name in ("tr-bert", "tr-gpt2", "en-bert", "en-gpt2"):
        losses = (cell(found(f"{name}-{x}"), "val_loss", ".3f") for x in ("scratch", "vectors"))
        row(name, *losses, FEWER_TOKENS[name[3:]])
    table("Decoder", "Parameters", "Tokens", "Seconds of steps", "Bits per byte")
    for name in ("source", "old", "new", "scratch-tokens", "scratch-time"):
        run = found(f"decoder-{name}")
        amounts = cell(run, "parameters", ".1f", 1e-6), cell(run, "tokens", ".2f", 1e-6)
        score = cell(scores(f"decoder-{name}-eval", "text"), "bits_per_byte", ".3f")
        row(name, *amounts, f"{seconds_of_steps(run['run']):.0f}" if run else "", score)


def main(turkish: str, english: str, data: str, work: str, *patterns: str) -> None:
    turkish, english, data = (Path(path).absolute() for path in (turkish, english, data))
    encoders.enter(work, turkish, data)
    write_inputs(english)
    for stage in (*encoder_jobs(data), *vector_jobs(), *decoder_jobs()):
        encoders.run_all(stage, patterns)
    print_tables()


if __name__ == "__main__":
    main(*sys.argv[1:])
