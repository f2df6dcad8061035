"""`speed.py TEXT [TOKENIZER...]`: prepare, whole process and cold, beside its rivals."""

import argparse
import json
from functools import partial
from pathlib import Path

from benchmarks.harness import (
    BERT,
    GPT2,
    cold_medians,
    forget,
    prepare,
    program,
    repeated,
    row,
    run,
    scratch,
    table,
    write_texts,
)
from benchmarks.preparing.choices import HELP, tokenizer_for

rival = partial(run, *program("preparing.rivals"))


def halves(text: Path) -> Path:
    """datatrove gives each task whole files, so it gets two of equal size. That is not timed."""
    data, folder = text.read_bytes(), Path("halves")
    middle = data.index(b"\n", len(data) // 2) + 1
    folder.mkdir()
    (folder / "0.jsonl").write_bytes(data[:middle])
    (folder / "1.jsonl").write_bytes(data[middle:])
    return folder


def beside_libraries(text: Path, choices: list[str], rounds: int) -> None:
    """Our start-up is a whole run on one short record."""
    titles = ("`prepare`", "Of that, start-up", "`datasets.map`", "datatrove", "Times the faster")
    table("Tokenizer", "Engine", *titles)
    shards, short = halves(text), write_texts("short.jsonl", iter(["One record."]), 0)
    for choice in choices:
        name, path = tokenizer_for(choice, text)
        forget()
        engine = json.loads(prepare(text, name).out)["engine"]
        jobs = {"ours": partial(prepare, text, name), "start": partial(prepare, short, name)}
        ours, start = cold_medians(jobs, rounds).values()
        inputs = {"datasets": text, "datatrove": shards}
        slow = cold_medians({job: partial(rival, job, i, path) for job, i in inputs.items()}, 1)
        times = (f"{seconds:.1f} s" for seconds in slow.values())
        row(
            choice,
            engine,
            f"{ours:.2f} s",
            f"{start:.2f} s",
            *times,
            f"{min(slow.values()) / ours:.1f}",
        )


def beside_the_bare_loop(text: Path, size: float, rounds: int) -> None:
    big = write_texts("big.jsonl", repeated(text), size)
    table(f"{size / 1e9:g} GB, repeated", "`prepare`", "Bare loop", "Of the bare loop")
    for choice in (GPT2, BERT):
        name, path = tokenizer_for(choice, text)
        jobs = {"ours": partial(prepare, big, name), "bare": partial(rival, "bare", big, path)}
        ours, bare = cold_medians(jobs, rounds).values()
        row(choice, f"{ours:.2f} s", f"{bare:.2f} s", f"{ours / bare:.2f}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", help="JSON Lines with a text field")
parser.add_argument("tokenizers", nargs="*", default=[GPT2, BERT], help=HELP)
parser.add_argument("--rounds", type=int, default=5, help="for the medians; a library runs once")
parser.add_argument(
    "--bare", type=float, metavar="GB", help="also the bare loop, on the text repeated to this size"
)
given = parser.parse_args()
with scratch(given.text) as text:
    beside_libraries(text, given.tokenizers, given.rounds)
    if given.bare:
        beside_the_bare_loop(text, given.bare * 1e9, given.rounds)
