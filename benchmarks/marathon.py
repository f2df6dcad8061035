"""`marathon.py TEXT FOLDER [GB]`: the students' input in full. Prepare, killed twice, then train.

The input is the text over and over, as .zst files that are kept in FOLDER. Each round has its own
substitution of letters in one word of twenty, so that no chunk repeats and new words keep coming.
"""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from backports import zstd
from harness import CORPUSMILL, row, scratch, table

LETTERS = b"abcdefghijklmnoprstuvyz"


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


folder = Path(sys.argv[2]).absolute()
with scratch(sys.argv[1]) as text:
    rounds = round(float(sys.argv[3] if sys.argv[3:] else 35) * 1e9 / text.stat().st_size)
    size = rounds * text.stat().st_size
    if not folder.exists():
        write_input(text, folder, rounds)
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
