"""`kills.py TEXT [KILLS] [SEED]`: kill seven commands at random moments, and compare the results.

Each trial starts a command on a small input in an empty folder, kills it and its workers up to four
times, and then lets it finish. The result must be an unbroken run's, byte for byte. Only a kill
that finds the command alive counts. The processes are forked from one that has done the imports, so
that the kills fall into the work and not into Python's start.
"""

import hashlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, islice
from multiprocessing.connection import wait
from pathlib import Path
from threading import Lock

import corpusmill
from benchmarks import harness
from corpusmill._pretrain import sample_plan

# Starting a process reads the status of those that ended, and a second reader would get 255.
REAPING = Lock()
EXACT = {"precision": "fp32", "kernels": "reference", "device": "cpu", "quiet": True}
TRAINING = {"size": "2x64", "seq_len": 32, "batch_size": 4, "steps": 24, "checkpoint_every": 3}


def pretrain_on_a_sample() -> None:
    """Take a sample of the input, and then make the run so much longer that it takes more."""
    sample_plan.LEAST_INPUT, sample_plan.LEAST_TOKENS = 0, 1000
    options = {name: value for name, value in TRAINING.items() if name != "steps"} | EXACT
    options |= {"vocab_size": 600, "near_duplicates": True, "chunk_size": "10kB", "workers": 1}
    if not Path("is_longer").exists():
        corpusmill.pretrain("../in.jsonl", "bert", "out", tokens=1500, **options)
        Path("is_longer").touch()
    assert corpusmill.pretrain("../in.jsonl", "bert", "out", tokens=8000, **options)["sample"]


# Each command has its call, and the patterns of the files that are its result.
COMMANDS = {
    "tokenizer": (
        lambda: corpusmill.train_tokenizer("../in.jsonl", "out", vocab_size=600, quiet=True),
        ["tokenizer*.json"],
    ),
    "prepare": (
        lambda: corpusmill.prepare(
            "../in.jsonl", "../tokenizer", "out", chunk_size="10kB", workers=2, quiet=True
        ),
        ["chunks/*/*", "manifest.json", "tokenizers/*/*"],
    ),
    "curate": (
        lambda: corpusmill.curate(
            "corpus", "out", near_duplicates=True, rules=True, workers=1, quiet=True
        ),
        ["versions/*.kept", "dropped.jsonl"],
    ),
    "export": (
        lambda: corpusmill.export(
            "corpus", "hdf5", "out", seq_len=64, shard_tokens=8000, workers=1, quiet=True
        ),
        ["*.h5"],
    ),
    "train": (
        lambda: corpusmill.train("corpus", "bert", "out", **TRAINING, **EXACT),
        ["model/*.safetensors", "model/tokenizer.json", "metrics.jsonl"],
    ),
    "pretrain": (
        pretrain_on_a_sample,
        ["model/*.safetensors", "metrics.jsonl", "corpus/chunks/*/*", "selection/versions/*.kept"],
    ),
    "finetune": (
        lambda: corpusmill.finetune(
            "../run",
            "../labelled.jsonl",
            "classify",
            "out",
            epochs=3,
            batch_size=8,
            checkpoint_every=2,
            **EXACT,
        ),
        ["model/*.safetensors", "metrics.jsonl"],
    ),
}


def call(name: str, folder: Path) -> None:
    os.setsid()
    os.chdir(folder)
    os.environ["CORPUSMILL_CACHE"] = str(folder / "cache")
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    (folder / "began").touch()
    COMMANDS[name][0]()


def run(name: str, folder: Path, seconds: float | None = None) -> bool:
    """Return whether the command was still running after so many seconds, and has been killed."""
    (folder / "began").unlink(missing_ok=True)
    process = multiprocessing.Process(target=call, args=(name, folder))
    with REAPING:
        process.start()
    while not (folder / "began").exists() and not wait([process.sentinel], 0.001):
        pass
    if not wait([process.sentinel], seconds):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        wait([process.sentinel])
    with REAPING:
        process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        log = (folder / "log").read_text()[-2000:]
        sys.exit(f"{folder.name} ended with status {process.exitcode}:\n{log}")
    return bool(process.exitcode)


def result_of(name: str, folder: Path) -> dict[str, str]:
    found = {}
    for path in (path for pattern in COMMANDS[name][1] for path in (folder / "out").glob(pattern)):
        data = path.read_bytes()
        if path.name == "metrics.jsonl":  # The rest of a line depends on the clock.
            data = repr(
                [(x["step"], x["loss"]) for x in map(json.loads, data.splitlines())]
            ).encode()
        found[str(path.relative_to(folder))] = hashlib.sha256(data).hexdigest()
    return found


def new_folder(name: str) -> Path:
    """A corpus is copied, since its plans and attributes are work that a kill may break."""
    folder = Path(name).absolute()
    shutil.copytree("corpus", folder / "corpus", ignore=shutil.ignore_patterns("plans", "runs"))
    return folder


def try_command(name: str, wanted: int, seed: int) -> tuple[str, int, int, int]:
    run(name, new_folder(f"{name}-warm"))
    began = time.perf_counter()
    run(name, unbroken := new_folder(f"{name}-unbroken"))
    seconds, expected = time.perf_counter() - began, result_of(name, unbroken)
    assert expected
    kills = wrong = 0
    for trial in count(1):
        rng, folder = random.Random(f"{seed} {name} {trial}"), new_folder(f"{name}-{trial}")
        for _ in range(min(rng.randint(1, 4), wanted - kills)):
            if not run(name, folder, rng.uniform(0, seconds)):
                break
            kills += 1
        run(name, folder)
        if (found := result_of(name, folder)) != expected:
            wrong += 1
            print(
                folder.name, "differs:", sorted(dict(found.items() ^ expected.items())), flush=True
            )
        shutil.rmtree(folder)
        if kills == wanted:
            return name, kills, trial, wrong


def main(source: str, kills: str = "1000", seed: str = "0") -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
    multiprocessing.set_start_method("forkserver")
    stages = ("_pretrain", "_finetune", "_export")
    modules = [f"corpusmill.{stage}.command" for stage in stages]
    modules += ["transformers.models.bert.modeling_bert", "torch._dynamo", "h5py", "eldc"]
    multiprocessing.set_forkserver_preload(modules)
    with harness.scratch(source) as path:
        texts = [text[:1500] for text in islice(harness.texts_in(path), 250)]
        harness.write_texts("in.jsonl", iter(texts + texts[::9]), 1e9)
        labelled = (json.dumps({"text": t[:80], "label": len(t) % 2}) + "\n" for t in texts[:60])
        Path("labelled.jsonl").write_text("".join(labelled))
        corpusmill.train_tokenizer("in.jsonl", "tokenizer", vocab_size=600, quiet=True)
        corpusmill.prepare("in.jsonl", "tokenizer", "corpus", chunk_size="20kB", quiet=True)
        corpusmill.train("corpus", "bert", "run", **TRAINING, **EXACT)
        shares = [len(range(n, int(kills), len(COMMANDS))) for n in range(len(COMMANDS))]
        harness.table("Command", "Kills", "Trials", "With another result")
        wrong = 0
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for row in pool.map(try_command, reversed(COMMANDS), shares, [int(seed)] * len(shares)):
                harness.row(*row)
                wrong += row[-1]
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main(*sys.argv[1:])
