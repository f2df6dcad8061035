"""`kills.py TEXT [KILLS] [SEED] [COMMAND...]`: kill commands at random, and compare the results.

Each trial starts a command on a small input in an empty folder, kills it and its workers up to four
times, and then lets it finish. The result must be an unbroken run's, byte for byte. Only a kill
that finds the command alive counts. The processes are forked from one that has done the imports, so
that the kills fall into the work and not into Python's start.
"""

import gc
import hashlib
import importlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count, islice
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import corpusmill
from benchmarks import harness

TEXT, SOURCE, VOCAB_SIZE = "../in.jsonl", "../run/model", 800
EXACT = {"precision": "fp32", "kernels": "reference", "device": "cpu", "quiet": True}
STEPS = {"seq_len": 32, "batch_size": 4, "checkpoint_every": 3} | EXACT
TUNING = {"batch_size": 8, "checkpoint_every": 2} | EXACT
CHUNKS = {"chunk_size": "20kB", "workers": 1}
TRAINED = ("model/*.safetensors", "model/tokenizer.json", "metrics.jsonl")
CHECKPOINT = "out/checkpoints/*"
TRIALS_PER_TIMING = 12  # The machine's speed varies, so the unbroken run is timed again and again.


def make_inputs(path: Path) -> None:
    texts = [text[:1500] for text in islice(harness.texts_in(path), 250)]
    harness.write_texts("in.jsonl", iter(texts + texts[::9]), 1e9)
    harness.write_texts("few.jsonl", iter(texts[:60]), 1e9)
    pieces = (text[start : start + 300] for text in harness.texts_in(path) for start in (0, 300))
    harness.write_texts("records.jsonl", pieces, 6e5)
    files = {
        "labelled.jsonl": [{"text": text[:80], "label": len(text) % 2} for text in texts[:60]],
        "pairs.jsonl": [{"query": text[60:100], "passage": text[:160]} for text in texts[:60]],
    }
    for name, records in files.items():
        Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    corpusmill.train_tokenizer("in.jsonl", "tokenizer", vocab_size=VOCAB_SIZE, quiet=True)
    corpusmill.prepare("in.jsonl", "tokenizer", "corpus", quiet=True, **CHUNKS)
    corpusmill.train("corpus", "bert", "run", size="2x64", steps=24, **STEPS)
    corpusmill.finetune("run", "pairs.jsonl", "embed", "embedder", epochs=1, **TUNING)


def pretrain_on_a_sample() -> None:
    """Take a sample of the input, and then make the run so much longer that it takes more."""
    from corpusmill._pretrain import sample_plan

    sample_plan.LEAST_INPUT, sample_plan.LEAST_TOKENS = 0, 1000
    options = {"size": "1x64", "vocab_size": 600, "near_duplicates": True} | STEPS | CHUNKS
    if not Path("is_longer").exists():
        corpusmill.pretrain(TEXT, "bert", "out", tokens=1000, **options)
        Path("is_longer").touch()
    corpusmill.pretrain(TEXT, "bert", "out", tokens=5000, **options)
    shares = json.loads(Path("out/corpusmill-run.json").read_text())["sample"]["shares"]
    assert shares[0] < shares[-1] < 0.5, shares


def transfer() -> None:
    """Trim the tokenizer and add a layer, so that the others are frozen at first."""
    options = {"transfer": SOURCE, "size": "3x64", "vocab_size": VOCAB_SIZE - 100}
    options |= {"steps": 18, "warmup_steps": 7}
    corpusmill.pretrain("../few.jsonl", out="out", **options, **STEPS, **CHUNKS)
    assert json.loads(Path("out/model/config.json").read_text())["vocab_size"] < VOCAB_SIZE


def search() -> None:
    """The score and passage of every record are the result."""
    found = corpusmill.search("../embedder", "../records.jsonl", "bir gün", top=10**6, quiet=True)
    assert len(found["results"]) == found["records"]
    Path("out").mkdir(exist_ok=True)
    Path("out/results.json").write_text(json.dumps(found["results"], indent=0))


class Command(NamedTuple):
    call: Callable[[], object]
    result: tuple[str, ...]  # These are patterns of files in `out`.
    saved: str  # A kill that leaves such a file has left work for the next call.


COMMANDS = {
    "tokenizer": Command(
        lambda: corpusmill.train_tokenizer(TEXT, "out", vocab_size=600, quiet=True),
        ("tokenizer*.json",),
        "out/*",
    ),
    "prepare": Command(
        lambda: corpusmill.prepare(
            "../records.jsonl", "../tokenizer", "out", chunk_size="5kB", workers=2, quiet=True
        ),
        ("chunks/*/*", "manifest.json", "tokenizers/*/*"),
        "out/chunks/*/*",
    ),
    "curate": Command(
        lambda: corpusmill.curate(
            "corpus", "out", near_duplicates=True, rules=True, workers=1, quiet=True
        ),
        ("versions/*.kept", "dropped.jsonl"),
        "corpus/attributes/*/*",
    ),
    "export": Command(
        lambda: corpusmill.export(
            "corpus", "hdf5", "out", seq_len=64, shard_tokens=8000, workers=1, quiet=True
        ),
        ("*.h5",),
        "out/*.h5",
    ),
    "train": Command(
        lambda: corpusmill.train("corpus", "bert", "out", size="2x64", steps=24, **STEPS),
        TRAINED,
        CHECKPOINT,
    ),
    "sampled": Command(
        pretrain_on_a_sample,
        (*TRAINED, "corpus/chunks/*/*", "selection/versions/*.kept"),
        CHECKPOINT,
    ),
    "transfer": Command(transfer, (*TRAINED, "corpus/chunks/*/*"), CHECKPOINT),
    "classify": Command(
        lambda: corpusmill.finetune(
            SOURCE, "../labelled.jsonl", "classify", "out", epochs=3, **TUNING
        ),
        TRAINED,
        CHECKPOINT,
    ),
    "embed": Command(
        lambda: corpusmill.finetune(SOURCE, "../pairs.jsonl", "embed", "out", epochs=2, **TUNING),
        TRAINED,
        CHECKPOINT,
    ),
    "search": Command(search, ("results.json",), "cache/corpora/*/vectors/*.bin"),
}


def run(call: Callable[[], object], folder: Path, seconds: float | None = None) -> bool:
    """Return whether the call was still running after so many seconds, and has been killed."""

    def in_the_fork() -> None:
        os.setsid()
        (folder / "began").touch()
        os.chdir(folder)
        os.environ["CORPUSMILL_CACHE"] = str(folder / "cache")
        os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        call()
        Path("modules").write_text("\n".join(sys.modules))

    (folder / "began").unlink(missing_ok=True)
    process = multiprocessing.get_context("fork").Process(target=in_the_fork)
    process.start()
    while not (folder / "began").exists() and not wait([process.sentinel], 0.001):
        pass
    if not wait([process.sentinel], seconds):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        log = (folder / "log").read_text()[-2000:]
        sys.exit(f"{folder.name} ended with status {process.exitcode}:\n{log}")
    return bool(process.exitcode)


def import_as_in(folder: Path) -> None:
    """Import what the call in this folder has imported, so that later forks need not."""
    for name in (folder / "modules").read_text().split():
        with suppress(ImportError):  # Libraries make some modules only when they run.
            importlib.import_module(name)
    gc.freeze()  # Otherwise a fork's first collection would copy every page.


def result_of(command: Command, folder: Path) -> dict[str, str]:
    found = {}
    for pattern in command.result:
        for path in (folder / "out").glob(pattern):
            data = path.read_bytes()
            if path.name == "metrics.jsonl":  # The rest of a line depends on the clock.
                lines = map(json.loads, data.splitlines())
                data = repr([(line["step"], line["loss"]) for line in lines]).encode()
            found[str(path.relative_to(folder / "out"))] = hashlib.sha256(data).hexdigest()
    return found


def new_folder() -> Path:
    """A corpus is copied, since its plans and attributes are work that a kill may break."""
    folder = Path("trial").absolute()
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree("corpus", folder / "corpus", ignore=shutil.ignore_patterns("plans", "runs"))
    return folder


def try_command(name: str, wanted: int, seed: str) -> int:
    """Print the command's row, and return the number of trials with another result."""
    command = COMMANDS[name]
    run(command.call, folder := new_folder())
    assert all(any((folder / "out").glob(pattern)) for pattern in command.result)
    expected = result_of(command, folder)
    import_as_in(folder)
    kills = midway = wrong = 0
    for trial in count():
        if trial % TRIALS_PER_TIMING == 0:
            folder, began = new_folder(), time.perf_counter()
            run(command.call, folder)
            seconds = time.perf_counter() - began
        rng, folder = random.Random(f"{seed} {name} {trial}"), new_folder()
        for _ in range(min(rng.randint(1, 4), wanted - kills)):
            if not run(command.call, folder, rng.uniform(0, seconds)):
                break
            kills += 1
            midway += any(folder.glob(command.saved))
        run(command.call, folder)
        if (found := result_of(command, folder)) != expected:
            wrong += 1
            files = sorted(dict(found.items() ^ expected.items()))
            print(f"Trial {trial} of {name} differs in {files}.", flush=True)
        if kills == wanted:
            harness.row(name, kills, midway, trial + 1, wrong)
            return wrong


def main(source: str, kills: str = "1000", seed: str = "0", *names: str) -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
    names = names or tuple(COMMANDS)
    with harness.scratch(source) as path:
        # This process computes nothing itself, since a fork would lack its libraries' threads.
        run(lambda: make_inputs(path), Path.cwd())
        harness.table("Command", "Kills", "With work saved", "Trials", "With another result")
        shares = [len(range(n, int(kills), len(names))) for n in range(len(names))]
        wrong = sum(try_command(*each, seed) for each in zip(names, shares, strict=True))
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main(*sys.argv[1:])
