"""What --transfer is worth, beside training from scratch and beside the source as it is.

    python -m benchmarks.jobs.transfer TURKISH ENGLISH DATA WORK [PATTERN]...

Each job has one core. DATA is the folder of public data that benchmarks/README.md lists.
Finished jobs are kept in WORK. With patterns such as "minilm*", only those jobs are run, and the
tables show what there is so far.
"""

import csv
import json
import os
import sys
import time
from fnmatch import fnmatch
from pathlib import Path
from statistics import fmean

import torch
import transformers
from backports import zstd

from benchmarks import harness
from benchmarks.harness import CORPUSMILL, program, row, table
from benchmarks.jobs import students
from corpusmill._run.folder import Run
from corpusmill._run.metrics import read_metrics, seconds_trained

MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
XLMR, DECODER = "FacebookAI/xlm-roberta-base", "distilbert/distilgpt2"
ENCODERS = {
    "scratch": ["--model", "bert"],
    "vectors": ["--model", "bert", "--size", "3x160", "--transfer", XLMR],
    "minilm": ["--transfer", MINILM],
    "xlmr": ["--transfer", XLMR],
    "xlmr-cut": ["--transfer", XLMR, "--size", "6x768"],
}
SOURCES = {"source-minilm": MINILM, "source-xlmr": XLMR}
SEEDS = range(3)
# Scratch gets 3M tokens, and the token vectors this many.
FEWER_TOKENS = {"bert": "1.5M", "gpt2": "2.25M"}
KINDS = {"bert": "wordpiece", "gpt2": "bpe"}
DECODER_TOKENS, DECODER_SECONDS = "70k", "240s"


def command(*args: object) -> list:
    return [*CORPUSMILL, *args, "--json"]


def encoder_jobs(data: Path) -> list[dict]:
    topics, entities = data / "classification/sib200-tur", data / "ner/tr_wiki"
    budget = ["clean.jsonl", "--budget", "1200s"]
    training = {n: command("pretrain", *budget, *own, "--out", n) for n, own in ENCODERS.items()}
    scoring = {}
    for name in (*ENCODERS, *SOURCES):
        model = SOURCES.get(name, name)
        for seed in SEEDS:
            flags = ["--test", f"{topics}-test.csv", "--seed", seed, "--out", f"{name}-sib{seed}"]
            scoring[f"{name}-sib{seed}"] = command("finetune", model, f"{topics}-train.csv", *flags)
        flags = ["--test", f"{entities}-test.conll.zst", "--out", f"{name}-ner"]
        scoring[f"{name}-ner"] = command("finetune", model, f"{entities}-dev.conll.zst", *flags)
        if model != MINILM:  # It has no head.
            flags = ["--text", "held-out.jsonl", "--seq-len", 64, "--sample", 600]
            flags += ["--pairs", data / "pairs/turblimp-16x100", "--limit", 15]
            scoring[f"{name}-eval"] = command("eval", model, *flags)
        scoring[f"{name}-speed"] = [*program("jobs.transfer"), "speed", model, f"{topics}-test.csv"]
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


@torch.no_grad()
def speed(model: str, file: str) -> None:
    """Print how many sentences a second the model reads in fp32, below any head."""
    with open(file, encoding="utf-8") as rows:
        texts = sorted((record["text"] for record in csv.DictReader(rows)), key=len)
    folder = f"{model}/model" if os.path.isdir(model) else model
    encoder = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    encoder(**tokenizer(texts[:8], padding=True, return_tensors="pt"))
    began = time.perf_counter()
    for start in range(0, len(texts), 16):
        encoder(**tokenizer(texts[start : start + 16], padding=True, return_tensors="pt"))
    rate = len(texts) / (time.perf_counter() - began)
    print(json.dumps({"sentences_per_second": rate, "parameters": encoder.num_parameters()}))


def write_inputs(turkish: Path, english: Path, data: Path) -> None:
    if not Path("clean.jsonl").exists():
        tests = ("pairs/turblimp-16x100", "classification/sib200-tur-test.csv")
        students.write_texts(turkish, [data / x for x in (*tests, "ner/tr_wiki-test.conll.zst")])
    if not Path("english.jsonl").exists():
        with open("held-out.jsonl", encoding="utf-8") as lines:
            starts = (json.loads(line)["text"][:400] for line in lines)
            harness.write_texts("held-out-start.jsonl", starts, 1e12)
        with zstd.open(english, "rb") as lines:
            harness.write_texts("english.jsonl", (json.loads(x)["text"] for x in lines), 28e6)


def found(name: str) -> dict:
    path = Path(f"{name}.json")
    return json.loads(path.read_text()) if path.exists() else {}


def cell(result: dict, key: str, form: str, scale: float = 1) -> str:
    return format(result[key] * scale, form) if key in result else ""


def scores(name: str, kind: str) -> dict:
    return found(f"{name}-eval")["models"][0][kind][0] if found(f"{name}-eval") else {}


def seconds_of_steps(folder: str) -> float:
    run = Run(folder)
    return seconds_trained(read_metrics(run), run.read_state().recipe)


def print_tables() -> None:
    measures = "Bits per byte", "TurBLiMP", "SIB-200", "Entities", "Sentences/s"
    table("Start", "Size", "Parameters", "Tokens", *measures)
    for name in (*ENCODERS, *SOURCES):
        run, timed = found(name), found(f"{name}-speed")
        topics = [100 * x["accuracy"] for seed in SEEDS if (x := found(f"{name}-sib{seed}"))]
        row(
            *(name, cell(run, "size", ""), cell(run or timed, "parameters", ".1f", 1e-6)),
            cell(run, "tokens", ".2f", 1e-6),
            cell(scores(name, "text"), "bits_per_byte", ".3f"),
            cell(scores(name, "pairs"), "accuracy", ".1f", 100),
            f"{fmean(topics):.1f} ({', '.join(f'{x:.1f}' for x in topics)})" if topics else "",
            cell(found(f"{name}-ner"), "f1", ".1f", 100),
            cell(timed, "sentences_per_second", ".0f"),
        )
    table("Model", "Scratch, 3M tokens", "Token vectors", "Their tokens")
    for name in ("tr-bert", "tr-gpt2", "en-bert", "en-gpt2"):
        losses = (cell(found(f"{name}-{x}"), "val_loss", ".3f") for x in ("scratch", "vectors"))
        row(name, *losses, FEWER_TOKENS[name[3:]])
    table("Decoder", "Parameters", "Tokens", "Seconds of steps", "Bits per byte")
    for name in ("source", "old", "new", "scratch-tokens", "scratch-time"):
        run = found(f"decoder-{name}")
        amounts = cell(run, "parameters", ".1f", 1e-6), cell(run, "tokens", ".2f", 1e-6)
        score = cell(scores(f"decoder-{name}", "text"), "bits_per_byte", ".3f")
        row(name, *amounts, f"{seconds_of_steps(run['run']):.0f}" if run else "", score)


def main(turkish: str, english: str, data: str, work: str, *patterns: str) -> None:
    paths = [Path(path).absolute() for path in (turkish, english, data)]
    os.makedirs(work, exist_ok=True)
    os.chdir(work)
    os.environ["CORPUSMILL_CACHE"] = os.path.abspath("cache")
    write_inputs(*paths)
    for stage in (*encoder_jobs(paths[2]), *vector_jobs(), *decoder_jobs()):
        names = [name for name in stage if any(fnmatch(name, x) for x in patterns or ["*"])]
        students.run_all({name: stage[name] for name in names}, cores=1)
    print_tables()


if __name__ == "__main__":
    speed(*sys.argv[2:]) if sys.argv[1] == "speed" else main(*sys.argv[1:])
