"""`marathon.py TEXT FOLDER`: the students' input in full.

The first part times `pretrain` up to its first step, and checks its sample. The second prepares
everything, killed twice, and then trains. Other flags go to `pretrain`.

The input is the text over and over, as .zst files that are kept in FOLDER. Each round has its own
substitution of letters in one word of twenty, so that no chunk repeats and new words keep coming.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from backports import zstd

from benchmarks.harness import CORPUSMILL, row, scratch, table
from corpusmill._store.documents import open_chunk
from corpusmill._store.folder import CorpusFolder

LETTERS = b"abcdefghijklmnoprstuvyz"
MOST_DEVIATIONS = 5  # By chance, one part in 1.7 million is off by more standard deviations.


def alterable(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of letters outside JSON's own syntax, and the word that each is in."""
    words = np.cumsum(data == ord(" "))
    in_json = np.unique(words[np.isin(data, list(b'"\\'))])
    places = np.flatnonzero(np.isin(data, list(LETTERS)) & ~np.isin(words, in_json))
    return places, words[places]


def write_input(text: Path, folder: Path, rounds: int) -> None:
    data = np.fromfile(text, np.uint8)
    places, words = alterable(data)
    groups = [places[words % 20 == turn] for turn in range(20)]
    folder.mkdir(parents=True)
    for turn in range(rounds):
        table = np.arange(256, dtype=np.uint8)
        table[list(LETTERS)] = random.Random(turn).sample(LETTERS, len(LETTERS))
        altered, chosen = data.copy(), groups[turn % 20]
        altered[chosen] = table[altered[chosen]]
        with (folder / f"{turn * len(data) // 10**9:02}.jsonl.zst").open("ab") as file:
            file.write(zstd.compress(altered.tobytes(), level=1))


def watch(title: str, *arguments: object, until=lambda: False) -> dict:
    """Time and peak memory of a command, which is killed once `until` holds."""
    command = [*CORPUSMILL, *map(str, arguments), "--json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
    began, peak = time.perf_counter(), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            parent = psutil.Process(process.pid)
            peak = max(peak, sum(p.memory_info().rss for p in (parent, *parent.children(True))))
        if until():
            os.killpg(process.pid, signal.SIGKILL)
        time.sleep(0.2)
    if process.returncode not in (0, -signal.SIGKILL):
        sys.exit(f"{command} failed.")
    row(title, f"{time.perf_counter() - began:.1f} s", f"{peak / 1e6:.0f} MB")
    return json.loads(process.stdout.read() or "{}")


def has_made(chunks: float):
    return lambda: sum(1 for _ in Path("corpus").glob("chunks/*/*.chunk")) >= chunks


def taken_by_tenth(corpus: CorpusFolder) -> tuple[np.ndarray, np.ndarray]:
    """For each tenth of each file, the records that were taken and all its records."""
    manifest = corpus.read()
    lines: dict[str, list[np.ndarray]] = {}
    for group in manifest.file_groups:
        for entry in group.entries:
            (segment,) = entry.segments  # A large file has its chunks to itself.
            numbers = segment.first_line + open_chunk(corpus, entry.chunk).read("lines")
            lines.setdefault(group.file_of(segment), []).append(numbers.astype(np.int64))
    taken, records = [], []
    for stamp in manifest.stamps():
        numbers = np.concatenate(lines[stamp.path])
        borders = np.linspace(1, 1 + len(numbers) + stamp.unsampled, 11).round()
        taken.append(np.histogram(numbers, borders)[0])
        records.append(np.diff(borders))
    return np.array(taken), np.array(records)


def first_step(folder: Path, size: int, flags: list[str]) -> None:
    pretrain = ("pretrain", folder, "--model", "bert", "--size", "tiny", "--vocab-size", 32000)
    pretrain += ("--near-duplicates", "--tokens", "1B", "--out", "run", *flags)
    metrics = Path("run/metrics.jsonl")
    table(f"{size / 1e9:.1f} GB", "Time", "Peak memory")
    watch(
        "`pretrain`, to its first step",
        *pretrain,
        until=lambda: metrics.exists() and metrics.stat().st_size,
    )
    corpus = CorpusFolder("run/corpus")
    kept = json.loads(Path("run/selection/manifest.json").read_text())
    manifest = corpus.read()
    files = (path for name in ("corpus", "selection") for path in Path("run", name).rglob("*"))
    on_disk = sum(path.stat().st_size for path in files)
    print(f"\nSlices up to {[each.high for each in manifest.slices]}: {manifest.tokens:,} tokens.")
    print(f"{kept['tokens']:,} are kept. The corpus and its selection take {on_disk / 1e9:.2f} GB.")
    taken, records = taken_by_tenth(corpus)
    table("Part", "Least share", "Most share", "Standard deviations off, at most")
    parts = {"Files": (taken.sum(1), records.sum(1)), "Tenths of files": (taken, records)}
    for title, (own, whole) in parts.items():
        share, shares = manifest.share, own / whole
        off = (np.abs(shares - share) / np.sqrt(share * (1 - share) / whole)).max()
        row(f"{title} ({own.size})", f"{shares.min():.2%}", f"{shares.max():.2%}", f"{off:.1f}")
        if off > MOST_DEVIATIONS:
            sys.exit(f"The sample is not even within {MOST_DEVIATIONS} standard deviations.")
    shutil.rmtree("run")


def everything(folder: Path, size: int) -> None:
    memory = ("--memory", "3GB")  # the default on Colab
    prepare = ("prepare", folder, "--tokenizer", "tokenizer", "--out", "corpus", *memory)
    train = ("train", "corpus", "--model", "bert", "--size", "tiny", "--out", "run")
    table(f"{size / 1e9:.1f} GB", "Time", "Peak memory")
    watch(
        "`tokenizer`",
        "tokenizer",
        folder,
        "--kind",
        "wordpiece",
        "--vocab-size",
        32000,
        "--out",
        "tokenizer",
        *memory,
    )
    watch("`prepare`, killed at a third", *prepare, until=has_made(size / 24e6 / 3))
    watch("again, killed at two thirds", *prepare, until=has_made(size / 24e6 * 2 / 3))
    report = watch("again, to the end", *prepare)
    watch("again, with nothing to do", *prepare)
    watch("`train`: planning and 10 steps", *train, "--steps", 10)
    watch("again, for 10 more", *train, "--steps", 20)
    print({name: report[name] for name in ("documents", "tokens", "chunks", "stored_bytes")})
    print({path.name[-20:]: path.stat().st_size for path in Path("corpus").glob("plans/*")})
    print("manifest", Path("corpus/manifest.json").stat().st_size)


parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("text")
parser.add_argument("folder", type=lambda path: Path(path).absolute())
parser.add_argument("--gigabytes", type=float, default=35)
parser.add_argument("--only", choices=["first-step", "everything"])
given, pretrain_flags = parser.parse_known_args()
with scratch(given.text) as text:
    rounds = round(given.gigabytes * 1e9 / text.stat().st_size)
    if not given.folder.exists():
        write_input(text, given.folder, rounds)
    if given.only != "everything":
        first_step(given.folder, rounds * text.stat().st_size, pretrain_flags)
    if given.only != "first-step":
        everything(given.folder, rounds * text.stat().st_size)
