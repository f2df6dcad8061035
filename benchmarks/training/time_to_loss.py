"""`time_to_loss.py TEXT WORK SEED OTHER [CASE...]`: how soon a run has another checkout's loss.

Both train from scratch with their defaults, at the same time and on the same core, so that a slow
minute of the machine hits both. The times are the CPU seconds of whole processes. A run of ours
that misses the loss is followed by a longer one. WORK is that of `recipes.py`.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import ROOT, row, table

# Each case has the other's millions of tokens, and the share of them that ours first tries.
CASES = {
    "bert-tiny": (5, 0.7),
    "gpt2-tiny": (5, 1.0),
    "bert-4x256": (2, 0.5),
    "gpt2-4x256": (2, 0.8),
}
GROWTH = 1.15


def start(checkout: Path, corpus: Path, case: str, millions: float, seed: str) -> subprocess.Popen:
    command = [
        sys.executable,
        *("-m", "benchmarks.training.time_to_loss"),
        "--train",
        corpus,
        *case.split("-"),
        f"{millions:g}M",
        seed,
    ]
    environment = os.environ | {"PYTHONPATH": f"{checkout}/src:{ROOT}", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)


def result_of(process: subprocess.Popen) -> dict:
    return json.loads(process.communicate()[0])


def train(corpus: str, model: str, size: str, tokens: str, seed: str) -> None:
    """This runs under either checkout, so it finds Muon by its name."""
    from torch.optim.optimizer import (
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    )

    import corpusmill

    muon, step_ends = [], []

    def note(optimizer: object, *_: object) -> None:
        if type(optimizer).__name__ == "Muon":
            muon.append(time.thread_time())

    register_optimizer_step_pre_hook(note)
    register_optimizer_step_post_hook(note)
    with TemporaryDirectory() as folder:
        os.environ["CORPUSMILL_CACHE"] = f"{folder}/cache"
        options = {"size": size, "tokens": tokens, "seed": int(seed), "eval_every": 10**6}
        options |= {"callback": lambda line: step_ends.append(time.thread_time()), "quiet": True}
        result = corpusmill.train(corpus, model, f"{folder}/run", **options)
    # The first step has no start to go by, and the last one is followed by the validation.
    in_muon = sum(muon[3:-2:2]) - sum(muon[2:-2:2])
    share = in_muon / (step_ends[-2] - step_ends[0])
    print(json.dumps(result | {"seconds": time.process_time(), "muon": share}))


def main(text: str, work: str, seed: str, other: str, *cases: str) -> None:
    from benchmarks.training.recipes import Bench

    bench = Bench(Path(text).absolute(), Path(work).absolute(), int(seed))
    corpora = {model: bench.corpus(model) for model in ("bert", "gpt2")}
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    titles = "Tokens", "Loss", "Time", "In Muon"
    table("Case", *(f"Other: {title}" for title in titles), *titles, "Our share of the time")
    for case in cases or CASES:
        (millions, share), corpus = CASES[case], corpora[case.partition("-")[0]]
        peer = start(Path(other).absolute(), corpus, case, millions, seed)
        ours = result_of(start(ROOT, corpus, case, share * millions, seed))
        theirs = result_of(peer)
        while True:
            cells = [
                cell
                for x in (theirs, ours)
                for cell in (
                    *(f"{x['tokens'] / 1e6:.1f}M", f"{x['val_loss']:.3f}"),
                    *(f"{x['seconds']:.0f} s", f"{x['muon']:.1%}"),
                )
            ]
            row(case, *cells, f"{ours['seconds'] / theirs['seconds']:.2f}")
            if ours["val_loss"] <= theirs["val_loss"]:
                break
            share *= GROWTH
            ours = result_of(start(ROOT, corpus, case, share * millions, seed))


if __name__ == "__main__":
    train(*sys.argv[2:]) if sys.argv[1] == "--train" else main(*sys.argv[1:])
