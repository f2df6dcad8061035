"""Embedders beside BM25 and sentence-transformers, and `search` on many records.

    python -m benchmarks.jobs.search TURKISH DATA WORK [quality] [speed] [scale]

DATA is the folder of public data that README.md in this folder lists. WORK keeps finished jobs.
"""

import csv
import json
import os
import random
import shutil
import statistics
import sys
import time
from pathlib import Path

from backports import zstd

from benchmarks import harness
from benchmarks.harness import CORPUSMILL, row, table

MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SMALL = "sentence-transformers/all-MiniLM-L6-v2"
RECORDS, ROUNDS = 100_000, 3
PASSAGES = 2000


def questions(files: list[Path]) -> list[tuple[str, str]]:
    """Return each question of files in SQuAD's layout, with its paragraph."""
    pairs = []
    for file in files:
        with zstd.open(file) as stream:
            for article in json.load(stream)["data"]:
                for paragraph in article["paragraphs"]:
                    pairs += [(x["question"], paragraph["context"]) for x in paragraph["qas"]]
    return pairs


def write_csv(name: str, rows: list[tuple[str, str]]) -> None:
    with open(name, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("question", "passage"), *rows])


def write_inputs(turkish: Path, data: Path) -> None:
    train = questions(sorted(data.glob("qa/thquad-train-*")))
    tests = {
        "thquad": questions(sorted(data.glob("qa/thquad-test-*"))),
        "xquad": questions([data / "qa/xquad.tr.json.zst"]),
    }
    with zstd.open(turkish) as lines:
        records = [x for x in map(json.loads, lines) if not x["source"].startswith("xquad")]
    known = list(dict.fromkeys(passage for _, passage in train))
    real = list(dict.fromkeys([*known, *(p for pairs in tests.values() for _, p in pairs)]))
    lines = {line for x in records for line in x["text"].splitlines() if 400 < len(line) < 900}
    others = random.Random(0).sample(sorted(lines), PASSAGES - len(real))
    write_csv("train.csv", train)
    for name, pairs in tests.items():
        own = {passage for _, passage in pairs}
        write_csv(f"{name}.csv", [*pairs, *(("", x) for x in (*real, *others) if x not in own)])
    for name, texts in (("passages", known), ("text", [*known, *(x["text"] for x in records)])):
        with open(f"{name}.jsonl", "w", encoding="utf-8") as file:
            file.writelines(json.dumps({"text": x}, ensure_ascii=False) + "\n" for x in texts)


def job(name: str, *arguments: object) -> dict:
    path = Path(f"{name}.json")
    if not path.exists() or not path.read_text():
        path.write_text(harness.run(*CORPUSMILL, *arguments, "--json").out)
    return json.loads(path.read_text())


def quality() -> None:
    text = "pretrain", "text.jsonl", "--transfer"
    job("start", *text, MINILM, "--tokens", "100k", "--out", "start")
    small = "--model", "bert", "--size", "tiny", "--tokens", "2M"
    job("tiny", *text, "FacebookAI/xlm-roberta-base", *small, "--out", "tiny")
    models = []
    for start in ("start", "tiny"):
        models.append(start)
        for name, file in ((f"{start}-pairs", "train.csv"), (f"{start}-none", "passages.jsonl")):
            job(name, "finetune", start, file, "--task", "embed", "--out", name)
            models.append(name)
    scored = job("scores", "eval", *models, MINILM, "--test", "thquad.csv", "--test", "xquad.csv")
    table("Model", "THQuAD", "With BM25", "XQuAD", "With BM25")
    for thquad, xquad in zip(
        *(x["alternatives"] for x in scored["models"][0]["test"]), strict=True
    ):
        row(thquad["name"], f"{thquad['mrr']:.3f}", "", f"{xquad['mrr']:.3f}", "")
    for model in scored["models"]:
        cells = (f"{x[key]:.3f}" for x in model["test"] for key in ("mrr", "hybrid_mrr"))
        row(model["model"], *cells)


def seconds_of(work) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def peer_training(pairs: list[tuple[str, str]], precision: str, mini_batch: int | None) -> float:
    """Return the seconds of `train()`. It saves nothing and measures nothing."""
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses

    model = st.SentenceTransformer(SMALL, device="cpu")
    loss = losses.MultipleNegativesRankingLoss(model)
    if mini_batch:
        loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=mini_batch)
    arguments = st.SentenceTransformerTrainingArguments(
        "peer",
        num_train_epochs=1,
        per_device_train_batch_size=64,
        bf16=precision == "bf16",
        use_cpu=True,
        optim="adamw_torch_fused",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = Dataset.from_list([{"query": query, "passage": own} for query, own in pairs])
    return seconds_of(st.SentenceTransformerTrainer(model, arguments, data, loss=loss).train)


def our_training(precision: str, micro_batch: int | None) -> float:
    """Return the seconds of all of `finetune`, which also loads, saves and scores."""
    import corpusmill

    shutil.rmtree("ours", ignore_errors=True)
    options = {"precision": precision, "micro_batch_size": micro_batch, "batch_size": 64}
    options |= {"epochs": 1, "test": "few.csv", "validation_fraction": 0, "quiet": True}
    return seconds_of(lambda: corpusmill.finetune(SMALL, "speed.csv", "embed", "ours", **options))


def speed(data: Path) -> None:
    """No text is there twice and none is over the model's length, so both do the same work."""
    import torch
    from sentence_transformers import SentenceTransformer

    from corpusmill._base.console import SilentConsole
    from corpusmill._run.pretrained import open_pretrained
    from corpusmill._tasks.embedder import Embedder

    peer = SentenceTransformer(SMALL, device="cpu")
    pairs = list(dict(questions([data / "qa/xquad.en.json.zst"])).items())[::2][:384]
    lengths = random.Random(0).choices(range(150, 600), k=len(pairs))
    pairs = [(q, f"{n} {own[: lengths[n]]}") for n, (q, own) in enumerate(pairs)]
    write_csv("speed.csv", pairs)
    write_csv("few.csv", [("Who is it?", "It is me."), ("Where is it?", "It is here.")])
    ours = Embedder.load(open_pretrained(SMALL), torch.device("cpu"), SilentConsole())
    queries, passages = map(list, zip(*pairs, strict=True))
    jobs = {
        "Embedding passages": (
            lambda: seconds_of(lambda: ours.passages(passages)),
            lambda: min(
                seconds_of(lambda n=n: peer.encode(passages, batch_size=n)) for n in (8, 32)
            ),
        ),
        "Embedding queries": (
            lambda: seconds_of(lambda: ours.queries(queries)),
            lambda: min(
                seconds_of(lambda n=n: peer.encode(queries, batch_size=n)) for n in (32, 64)
            ),
        ),
    }
    for precision, size in (("fp32", None), ("bf16", None), ("bf16", 16)):
        jobs[f"Training in {precision}" + (f", {size} texts at a time" if size else "")] = (
            lambda p=precision, n=size: our_training(p, n),
            lambda p=precision, n=size: peer_training(pairs, p, n),
        )
    found = {}
    for name, both in jobs.items():
        times = [[side() for side in both] for _ in range(ROUNDS)]
        found[name] = [statistics.median(side) for side in zip(*times, strict=True)]
    table("Job", "Ours", "sentence-transformers", "Ratio")
    for name, (own, theirs) in found.items():
        row(name, f"{own:.2f} s", f"{theirs:.2f} s", f"{theirs / own:.2f}")


def scale() -> None:
    """The records are short, since a second query's cost goes by their number alone."""
    lines = (line for text in harness.texts_in(Path("text.jsonl")) for line in text.splitlines())
    texts = list(dict.fromkeys(line[:30] for line in lines if len(line) > 30))[:RECORDS]
    assert len(texts) == RECORDS
    os.environ["CORPUSMILL_CACHE"] = os.path.abspath("scale-cache")
    table("Call", "Records", "Embedded", "Seconds, without the model", "In all", "Peak memory")

    def call(title: str, file: str, query: str) -> None:
        done = harness.run(*CORPUSMILL, "search", SMALL, file, query, "--json", weigh=True)
        found = json.loads(done.out)
        times = f"{found['seconds']:.2f}", f"{done.seconds:.1f}"
        row(title, found["records"], found["embedded"], *times, f"{done.peak / 1e6:.0f} MB")

    for name, some in (("few.jsonl", [f"{n}." for n in range(100)]), ("many.jsonl", texts)):
        harness.write_texts(name, iter(some), 1e12)
        call("First query", name, "vergi borcu")
        call("Second query", name, "dosya sistemi")
    harness.write_texts("many.jsonl", iter(["Yeni bir kayıt.", *texts[1:]]), 1e12)
    call("After an edit", "many.jsonl", "yeni kayıt")


def main(turkish: str, data: str, work: str, *parts: str) -> None:
    source, folder = Path(turkish).absolute(), Path(data).absolute()
    os.makedirs(work, exist_ok=True)
    os.chdir(work)
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    if not Path("text.jsonl").exists():
        write_inputs(source, folder)
    for part in parts or ("quality", "speed", "scale"):
        {"quality": quality, "speed": lambda: speed(folder), "scale": scale}[part]()


if __name__ == "__main__":
    main(*sys.argv[1:])
