"""What the benchmarks share: a scratch folder, inputs, and whole processes timed and weighed."""

import compileall
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from backports import zstd

ROOT = Path(__file__).absolute().parent.parent
CORPUSMILL = [sys.executable, "-m", "corpusmill"]
GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"


class Measured(NamedTuple):
    seconds: float
    peak: int  # bytes: the resident memory of all its processes together
    out: str
    error: str = ""  # This is what a command that failed has said.


@contextmanager
def in_empty_folder() -> Iterator[None]:
    """Work in an empty folder with an empty cache."""
    # As pip does on installing; an editable install may have been told to keep no bytecode.
    compileall.compile_dir(ROOT / "src", quiet=1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ |= {"CORPUSMILL_CACHE": f"{folder}/cache", "HF_DATASETS_CACHE": f"{folder}/hf"}
        os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        yield


@contextmanager
def scratch(source: str) -> Iterator[Path]:
    """Work in an empty folder. Yields the source, decompressed."""
    path = Path(source).absolute()
    with in_empty_folder():
        opener = zstd.open if path.suffix == ".zst" else open
        with opener(path, "rb") as packed, open("text.jsonl", "wb") as plain:
            shutil.copyfileobj(packed, plain)
        yield Path("text.jsonl")


def program(name: str, python: str = sys.executable) -> list[str]:
    """Return the command that runs another benchmark, such as "jobs.search", from any folder."""
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    return ["env", f"PYTHONPATH={paths}", python, "-m", f"benchmarks.{name}"]


def forget() -> None:
    """Make the next run a cold one."""
    for folder in ("out", "cache", "hf"):
        shutil.rmtree(folder, ignore_errors=True)
    os.sync()


def run(*command: object, weigh: bool = False, may_fail: bool = False) -> Measured:
    """Weighing costs time, so a weighed run's time compares only with another's."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        began, peak = time.perf_counter(), 0
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err)
        while weigh and process.poll() is None:
            with suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                family = [parent, *parent.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.01)
        status = process.wait()
        seconds = time.perf_counter() - began
        out.seek(0)
        err.seek(0)
        if status and not may_fail:
            sys.exit(f"{command} failed:\n{err.read()[-3000:]}")
        return Measured(seconds, peak, out.read(), err.read() if status else "")


def prepare(source: object, tokenizer: str, *flags: object, weigh: bool = False) -> Measured:
    arguments = ("prepare", source, "--tokenizer", tokenizer, "--out", "out", "--json", *flags)
    return run(*CORPUSMILL, *arguments, weigh=weigh)


def cold_medians(jobs: dict[str, Callable[[], Measured]], rounds: int) -> dict[str, float]:
    """The jobs take turns, so that a slow minute of the machine hits them all."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            forget()
            times[name].append(job().seconds)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def texts_in(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        yield from (json.loads(line)["text"] for line in file)


def write_texts(path: str, texts: Iterator[str], size: float) -> Path:
    with open(path, "wb") as file:
        for text in texts:
            file.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")
            if file.tell() >= size:
                break
    return Path(path)


def repeated(path: Path) -> Iterator[str]:
    """The text over and over. Each document gets a number, so that no chunk repeats."""
    for turn in range(10**6):
        yield from (f"{turn} {text}" for text in texts_in(path))


def new_words() -> Iterator[str]:
    """Random letters: nearly every word is new, which is the worst case for a word cache."""
    rng = random.Random(0)
    letters = bytes(32 if i < 26 else 97 + i % 26 for i in range(256))
    while True:
        yield rng.randbytes(9000).translate(letters).decode()


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))
