"""`curate`: what it finds, how it compares with datatrove, its scale, and whether it helps.

    python benchmarks/curation.py pairs ENGLISH TURKISH CHINESE
    python benchmarks/curation.py rules PYTHON LANGUAGE TEXT [FINEWEB2_CONFIG]
    python benchmarks/curation.py speed PYTHON ENGLISH SAMPLE TEST_SET
    python benchmarks/curation.py scale
    python benchmarks/curation.py helps TURKISH ENGLISH

The texts are JSON Lines. PYTHON belongs to an environment that has
`datatrove[processing] "xxhash<4" spacy`.
"""

import base64
import json
import os
import random
import resource
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import harness
import numpy as np
import synthetic
from harness import CORPUSMILL, GPT2, HERE, row, table

import corpusmill
from corpusmill._curate.rules import RULES

sys.path.append(str(HERE.parent / "tests"))
from planted import planted_pairs, units_of

RIVAL_BYTES = 4e6  # datatrove gets this much of the text, which takes it half a minute.


def dropped_in(folder: str) -> dict[int, dict]:
    with open(f"{folder}/dropped.jsonl") as lines:
        return {entry["document"]: entry for entry in map(json.loads, lines)}


def pairs(*sources: str) -> None:
    table("Language", "Tokenizer", "Pairs", "Found at 0.9", "At 0.8", "At 0.5")
    for language, source in zip(("English", "Turkish", "Chinese"), sources, strict=True):
        with harness.scratch(source) as path:
            texts, joiner = list(islice(harness.texts_in(path), 1200)), " "
            if language == "Chinese":  # Its documents are few, so each gives several texts.
                han = "".join(
                    u for text in texts for u in units_of(text) if "\u4e00" <= u[0] <= "\u9fff"
                )
                texts, joiner = [han[at : at + 300] for at in range(0, len(han), 300)][:1000], ""
            planted = [planted_pairs(texts, s, random.Random(0), joiner) for s in (0.9, 0.8, 0.5)]
            for kind in ("GPT-2", "wordpiece", "unigram"):
                if kind != "GPT-2":
                    sample = [{"text": text} for text in planted[0][::2]]
                    corpusmill.train_tokenizer(sample, kind, kind=kind, vocab_size=8000, quiet=True)
                shares = []
                for documents in planted:
                    records = [{"text": text} for text in documents]
                    corpus = corpusmill.prepare(
                        records, GPT2 if kind == "GPT-2" else kind, "c", quiet=True
                    )
                    corpusmill.curate(corpus, "kept", near_duplicates=True, quiet=True)
                    found = sum(number % 2 for number in dropped_in("kept"))
                    shares.append(f"{found / (len(documents) / 2):.1%}")
                row(language, kind, len(documents) // 2, *shares)


def rival(python: str, job: str, path: Path, language: str, *more: str) -> dict:
    os.makedirs("rival", exist_ok=True)
    text = harness.write_texts("rival/text.jsonl", harness.texts_in(path), RIVAL_BYTES)
    found = harness.run(python, HERE / "curation_rival.py", job, "rival", language, *more).out
    return json.loads(found) | {"bytes": sum(len(t.encode()) for t in harness.texts_in(text))}


def rules(python: str, language: str, source: str, *config: str) -> None:
    config = tuple(map(os.path.abspath, config))
    with harness.scratch(source) as path:
        theirs = rival(python, "rules", path, language, *config)["verdicts"]
        corpus = corpusmill.prepare("rival", GPT2, "corpus", quiet=True)
        ours_alone = ["min-bytes-per-token=off", "max-unknown-tokens=off"]
        if not config:  # datatrove has the published thresholds, which --rules loosens.
            ours_alone[:0] = (f"{name}={rule.english}" for name, rule in RULES.items())
        options = {"rules": True, "threshold": ours_alone, "rules_file": next(iter(config), None)}
        corpusmill.curate(corpus, "kept", quiet=True, **options)
        ours = dropped_in("kept")
    differing = Counter(
        v or ours[n]["reason"] for n, v in enumerate(theirs) if bool(v) != (n in ours)
    )
    table("Documents", "datatrove drops", "We drop", "Same verdict", "The others' reasons")
    shares = (sum(map(bool, theirs)), len(ours), len(theirs) - differing.total())
    row(len(theirs), *(f"{count / len(theirs):.1%}" for count in shares), differing.most_common(3))


def cpu_seconds(*arguments: object) -> float:
    def so_far() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    for folder in ("attributes", "curation"):
        shutil.rmtree(f"out/{folder}", ignore_errors=True)
    began = so_far()
    harness.run(*CORPUSMILL, "curate", "out", "--out", "kept", *arguments)
    return so_far() - began


def speed(python: str, source: str, sample: str, test_set: str) -> None:
    """Ours is the whole command's CPU time. datatrove's leaves out its start."""
    everything = ["--near-duplicates", "--language", "en", "--rules", "--keep", "30%"]
    everything += ["--like", os.path.abspath(sample), "--exclude", os.path.abspath(test_set)]
    table("Text", "Work", "Ours, MB a CPU second", "datatrove", "Ratio")
    with harness.scratch(source) as path:
        minhash, gopher = (rival(python, job, path, "en") for job in ("minhash", "rules"))
        for text in (path, harness.write_texts("large.jsonl", harness.repeated(path), 1e9)):
            size = json.loads(harness.prepare(text, GPT2).out)["text_bytes"] / 1e6
            for work, flags, seconds in (
                ("Near-duplicates", everything[:1], minhash["seconds"]),
                ("Everything", everything, minhash["seconds"] + gopher["seconds"]),
            ):
                ours, theirs = size / cpu_seconds(*flags), minhash["bytes"] / 1e6 / seconds
                row(f"{size:.0f} MB", work, f"{ours:.1f}", f"{theirs:.2f}", f"{ours / theirs:.0f}")


def random_documents(count: int, copies: int) -> Iterator[np.ndarray]:
    """Yield blocks of documents of 30 common words. The copies differ in their last word."""
    vocabulary = corpusmill.prepare([{"text": "a"}], GPT2, "words", quiet=True).tokenizer_path
    ids = json.loads((vocabulary / "tokenizer.json").read_text())["model"]["vocab"]
    words = np.array([id for token, id in ids.items() if token[0] == "Ġ" and token[1:].isalpha()])
    rng = np.random.default_rng(0)
    original = rng.choice(words[:5000], 29)
    for _ in range(0, count, 25_000):
        block = rng.choice(words[:5000], (25_000, 30))
        block[rng.random(len(block)) < copies / count, :29] = original
        yield block


def scale() -> None:
    def curate(name: str, *flags: str) -> None:
        command = ["curate", "corpus", "--out", "kept", "--memory", "600MB", "--json"]
        done = harness.run(*CORPUSMILL, *command, "--near-duplicates", *flags, weigh=True)
        dropped = json.loads(done.out)["dropped"]
        row(name, f"{done.seconds:.1f} s", f"{done.peak / 1e6:.0f} MB", dropped)

    table("Job", "Time", "Peak memory", "Dropped")
    for count in (250_000, 1_000_000):
        with harness.in_empty_folder():
            synthetic.write_corpus("corpus", GPT2, random_documents(count, count))
            curate(f"One cluster of {count:,}")
            curate("The same, clustered again", "--similarity", "0.75")
    with harness.in_empty_folder():
        synthetic.write_corpus("corpus", GPT2, random_documents(11_000_000, 1_000_000))
        curate("11,000,000 documents", "--threshold", "max-word-length=7")
        curate("Another --threshold", "--threshold", "max-word-length=5.5")
        curate("Another --similarity", "--threshold", "max-word-length=7", "--similarity", "0.8")


def dirtied(clean: list[str], foreign: list[str], rng: random.Random) -> list[str]:
    """Add, for every 10 documents: 10 near-copies, 3 in English, 3 of keywords and 2 of noise."""

    def near_copy(text: str) -> str:
        return " ".join(word for word in text.split(" ") if rng.random() > 0.005)

    def keywords(text: str) -> str:
        words = rng.choices(text.split(), k=12)
        return "\n".join(" ".join(rng.choices(words, k=6)) for _ in range(100))

    def noise() -> str:
        if rng.random() < 0.5:
            return base64.encodebytes(rng.randbytes(2000)).decode()
        return "\n".join(" | ".join(str(rng.randrange(10**5)) for _ in range(8)) for _ in range(60))

    tenth = len(clean) // 10
    dirty = clean + [near_copy(text) for text in clean[: tenth // 2] for _ in range(20)]
    dirty += [text[:5000] for text in foreign[: 3 * tenth]]
    dirty += [keywords(text) for text in clean[: 3 * tenth]] + [noise() for _ in range(2 * tenth)]
    rng.shuffle(dirty)
    return dirty


def helps(turkish: str, english: str) -> None:
    with harness.scratch(english) as path:
        foreign = list(harness.texts_in(path))
    with harness.scratch(turkish) as path:
        texts = list(harness.texts_in(path))
        files = {"held-out": texts[:150], "good": texts[150:400], "clean": texts[400:]}
        files["dirty"] = dirtied(files["clean"], foreign, random.Random(0))
        for name, documents in files.items():
            harness.write_texts(f"{name}.jsonl", iter(documents), 1e12)
        corpusmill.train_tokenizer("dirty.jsonl", "tokenizer", vocab_size=8192, quiet=True)
        for name in ("clean", "dirty"):
            corpusmill.prepare(f"{name}.jsonl", "tokenizer", name, quiet=True)
        usual = {"near_duplicates": True, "language": "tr", "rules": True, "quiet": True}
        corpusmill.curate("dirty", "rules", **usual)
        corpusmill.curate(
            "dirty", "like", **usual | {"rules": False}, like="good.jsonl", keep="25%"
        )
        os.environ["OMP_NUM_THREADS"] = "1"

        def score(name: str) -> tuple[str, ...]:
            flags = f"--model gpt2 --size tiny --seq-len 128 --tokens 1.5M --out {name}-run"
            harness.run(*CORPUSMILL, "train", name, *flags.split())
            done = harness.run(
                *CORPUSMILL, "eval", f"{name}-run", "--text", "held-out.jsonl", "--json"
            )
            (text,) = json.loads(done.out)["models"][0]["text"]
            return name, f"{corpusmill.open(name).tokens:,}", f"{text['bits_per_byte']:.3f}"

        table("Trained on", "Tokens in it", "Bits per byte on clean text")
        for cells in ThreadPoolExecutor(2).map(score, ("dirty", "rules", "like", "clean")):
            row(*cells)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (pairs, rules, speed, scale, helps)}
    parts[sys.argv[1]](*sys.argv[2:])
