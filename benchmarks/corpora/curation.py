"""`curate`: what it finds, how it compares with datatrove, its scale, and whether it helps.

    python -m benchmarks.corpora.curation pairs ENGLISH TURKISH CHINESE
    python -m benchmarks.corpora.curation resembles ENGLISH
    python -m benchmarks.corpora.curation memory ENGLISH
    python -m benchmarks.corpora.curation rules PYTHON LANGUAGE TEXT [FINEWEB2_CONFIG]
    python -m benchmarks.corpora.curation speed PYTHON ENGLISH SAMPLE TEST_SET
    python -m benchmarks.corpora.curation scale
    python -m benchmarks.corpora.curation helps TURKISH ENGLISH

The texts are JSON Lines. PYTHON belongs to an environment that has
`datatrove[processing] "xxhash<4" spacy`.
"""

import base64
import json
import os
import random
import re
import resource
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

import corpusmill
from benchmarks import harness
from benchmarks.corpora import synthetic
from benchmarks.harness import CORPUSMILL, GPT2, program, row, table
from corpusmill._curate.rules import RULES
from tests.planted import jaccard, near_copy, planted_pairs, units_of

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


def resembles(source: str) -> None:
    """Hold what is dropped, and what is left, against the exact Jaccard similarity."""
    table("Documents", "Dropped", "Least similarity to the kept one", "Of kept neighbours")
    with harness.scratch(source) as path:
        rng, words = random.Random(0), units_of(" ".join(islice(harness.texts_in(path), 200)))
        windows = [words[at : at + 200] for at in range(0, 20_000, 10)]
        versions = [words[:300]]
        while len(versions) < 1000:
            versions.append(near_copy(versions[-1], 0.9, rng))
        kinds = {"2,000 windows of a text": windows, "1,000 versions of a page": versions}
        for alike in (0.5, 0.6):
            own = round(150 * (1 / alike - 1))
            pages = [words[:304] + rng.choices(words, k=own) for _ in range(5000)]
            kinds[f"5,000 pages of one template, {alike} alike"] = pages
        for name, documents in kinds.items():
            records = [{"text": " ".join(units)} for units in documents]
            corpus = corpusmill.prepare(records, GPT2, "c", quiet=True)
            corpusmill.curate(corpus, "kept", near_duplicates=True, quiet=True)
            dropped = dropped_in("kept")
            alike = [jaccard(documents[n], documents[x["kept"]]) for n, x in dropped.items()]
            kept = [units for n, units in enumerate(documents) if n not in dropped]
            least = f"{min(alike):.2f}" if alike else ""
            closest = max(jaccard(*pair) for pair in pairwise(kept))
            row(name, f"{len(dropped) / len(documents):.1%}", least, f"{closest:.2f}")


def memory(source: str) -> None:
    """Each file is tried under 400 MB, and then under the least that its refusal asks for."""

    def attempt(flags: str, limit: str) -> tuple[str, str]:
        for folder in ("attributes", "curation"):
            shutil.rmtree(f"out/{folder}", ignore_errors=True)
        command = [*CORPUSMILL, "curate", "out", *flags.split(), "--memory", limit]
        began = children_seconds()
        done = harness.run(*command, weigh=True, may_fail=True)
        spent = f"{done.peak / 1e6:.0f} MB, {children_seconds() - began:.1f} s"
        asked = re.search(r"Give at least (\d+MB)", done.error)
        return f"refused: {spent}" if done.error else spent, asked[1] if asked else ""

    table("File", "Under 400 MB: peak and CPU time", "It asks for", "Under that")
    with harness.scratch(source) as path:
        harness.prepare(path, GPT2)
        rng, han = random.Random(0), [chr(code) for code in range(0x4E00, 0x5E00)]

        def sentences() -> Iterator[str]:
            for text in harness.texts_in(path):
                yield from (x + "." for x in " ".join(text.split()).split(". "))

        kinds = {
            "documents": lambda: harness.texts_in(path),
            "sentences": sentences,
            "Chinese": lambda: ("".join(rng.choices(han, k=300)) for _ in range(10**6)),
        }
        files = [("documents", size) for size in (2, 22.6, 30, 62)]
        files += [("sentences", 22.6), ("Chinese", 22.6)]
        jobs = [("--exclude", *file) for file in files]
        jobs += [("--like", "documents", 100), ("--like", "sentences", 50)]
        for option, kind, size in jobs:
            harness.write_texts("file.jsonl", kinds[kind](), size * 1e6)
            flags = f"{option} file.jsonl" + " --keep 30%" * (option == "--like")
            first, least = attempt(flags, "400MB")
            row(f"{option}, {size} MB of {kind}", first, least, least and attempt(flags, least)[0])


def rival(python: str, job: str, path: Path, language: str, *more: str) -> dict:
    os.makedirs("rival", exist_ok=True)
    text = harness.write_texts("rival/text.jsonl", harness.texts_in(path), RIVAL_BYTES)
    found = harness.run(
        *program("corpora.curation_rival", python), job, "rival", language, *more
    ).out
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


def children_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def cpu_seconds(*arguments: object) -> float:
    for folder in ("attributes", "curation"):
        shutil.rmtree(f"out/{folder}", ignore_errors=True)
    began = children_seconds()
    harness.run(*CORPUSMILL, "curate", "out", "--out", "kept", *arguments)
    return children_seconds() - began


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
        began = children_seconds()
        done = harness.run(*CORPUSMILL, *command, "--near-duplicates", *flags, weigh=True)
        dropped = json.loads(done.out)["dropped"]
        row(name, f"{children_seconds() - began:.1f} s", f"{done.peak / 1e6:.0f} MB", dropped)

    table("Job", "CPU time", "Peak memory", "Dropped")
    for count in (250_000, 1_000_000):
        with harness.in_empty_folder():
            synthetic.write_corpus("corpus", GPT2, random_documents(count, count))
            curate(f"One cluster of {count:,}")
            curate("The same, clustered again", "--similarity", "0.75")
    for count in (250_000, 1_000_000):
        with harness.in_empty_folder():
            words = np.concatenate(list(random_documents(50_000, 0))).ravel()
            windows = np.lib.stride_tricks.sliding_window_view(words, 60)[:count]
            blocks = (windows[at : at + 25_000].copy() for at in range(0, count, 25_000))
            synthetic.write_corpus("corpus", GPT2, blocks)
            curate(f"One chain of {count:,} windows")
    with harness.in_empty_folder():
        synthetic.write_corpus("corpus", GPT2, random_documents(11_000_000, 1_000_000))
        curate("11,000,000 documents", "--threshold", "max-word-length=7")
        curate("Another --threshold", "--threshold", "max-word-length=5.5")
        curate("Another --similarity", "--threshold", "max-word-length=7", "--similarity", "0.8")


def dirtied(clean: list[str], foreign: list[str], rng: random.Random) -> list[str]:
    """Add, for every 10 documents: 10 near-copies, 3 in English, 3 of keywords and 2 of noise."""

    def thinned(text: str) -> str:
        return " ".join(word for word in text.split(" ") if rng.random() > 0.005)

    def keywords(text: str) -> str:
        words = rng.choices(text.split(), k=12)
        return "\n".join(" ".join(rng.choices(words, k=6)) for _ in range(100))

    def noise() -> str:
        if rng.random() < 0.5:
            return base64.encodebytes(rng.randbytes(2000)).decode()
        return "\n".join(" | ".join(str(rng.randrange(10**5)) for _ in range(8)) for _ in range(60))

    tenth = len(clean) // 10
    dirty = clean + [thinned(text) for text in clean[: tenth // 2] for _ in range(20)]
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
    parts = {part.__name__: part for part in (pairs, resembles, memory, rules, speed, scale, helps)}
    parts[sys.argv[1]](*sys.argv[2:])
