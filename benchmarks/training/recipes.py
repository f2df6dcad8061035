"""`recipes.py TEXT WORK SEED PART...`: the tuned recipe beside the classic one, by tokens.

The parts are tiny, families, grown, wide, long and small. `downstream=DATA` scores and fine-tunes
the models of tiny, where DATA is the folder that README.md here describes. Runs are kept in
WORK, so a benchmark that was stopped goes on, and no run is trained twice.
"""

import json
import sys
from contextlib import chdir, nullcontext
from pathlib import Path
from typing import NamedTuple

import torch

import corpusmill
from benchmarks.harness import CORPUSMILL, program, row, run, table
from benchmarks.training.emulated_fp16 import EmulatedFp16

# Each case has a model, a size, and the millions of tokens for the tuned and the classic recipe.
PARTS = {
    "tiny": [("bert", "tiny", 2, 20), ("gpt2", "tiny", 2, 6), ("roberta", "tiny", 2, 20)],
    "families": [
        (model, "tiny", 0.6, 1.8) for model in ("llama", "modernbert", "longformer", "bigbird")
    ],
    "wide": [("bert", "4x256", 0.5, 1.5), ("gpt2", "4x256", 0.4, 0.8)],
    "long": [("bert", "tiny", 20, 20)],
    "small": [("bert", "small", 0.3, 0.3)],
}
# Each language has its minimal pairs, and the task, training file and test file of each job.
DOWNSTREAM = {
    "english": (
        "pairs/blimp-5x100",
        ("classify", "classification/banking77-train.csv", "classification/banking77-test.csv"),
    ),
    "turkish": (
        "pairs/turblimp-16x100",
        ("tag", "tagging/tr_boun-ud-dev.conllu.zst", "tagging/tr_boun-ud-test.conllu.zst"),
        ("classify", "classification/atis-tur-train.csv", "classification/atis-tur-test.csv"),
    ),
}


class Bench(NamedTuple):
    text: Path
    work: Path
    seed: int

    @property
    def name(self) -> str:
        return self.text.name.partition(".")[0]

    def corpus(self, model: str) -> Path:
        kind = "wordpiece" if model == "bert" else "bpe"
        corpus, tokenizer = (self.work / f"{start}{self.name}-{kind}" for start in ("", "tok-"))
        if not corpus.exists():
            flags = ("--kind", kind, "--vocab-size", 8192, "--out", tokenizer)
            run(*CORPUSMILL, "tokenizer", self.text, *flags)
            run(*CORPUSMILL, "prepare", self.text, "--tokenizer", tokenizer, "--out", corpus)
        return corpus

    def train(self, model: str, size: str, recipe: str, millions: float, **options) -> dict:
        """Train one case. Further options must be named by `suffix`."""
        shape = model if size == "tiny" else f"{model}-{size}"
        out = f"{self.name}-{shape}-{recipe}-{millions:g}{options.pop('suffix', '')}"
        corpus = self.corpus("bert" if "init" in options else model)
        options |= {"size": size, "recipe": recipe, "tokens": f"{millions}M", "seed": self.seed}
        return corpusmill.train(
            corpus, model, self.work / "runs" / out, eval_every=1000, quiet=True, **options
        )


def compare(bench: Bench, part: str) -> None:
    table("Model", "Size", "Tuned: tokens", "Loss", "Classic: tokens", "Loss")
    for model, size, ours, theirs in PARTS[part]:
        # The classic batch of `small` would leave it 10 steps, all of them warm-up.
        fair = {"batch_size": 8, "warmup_steps": 10} if size == "small" else {}
        tuned = bench.train(model, size, "tuned", ours)["val_loss"]
        classic = bench.train(model, size, "classic", theirs, **fair)["val_loss"]
        row(model, size, f"{ours:g}M", f"{tuned:.3f}", f"{theirs:g}M", f"{classic:.3f}")
        if size == "small":
            with nullcontext() if torch.cuda.is_available() else EmulatedFp16():
                half = bench.train(model, size, "tuned", ours, precision="fp16", suffix="-fp16")
            row(model, "small, in fp16", f"{ours:g}M", f"{half['val_loss']:.3f}", "", "")


def grown(bench: Bench) -> None:
    """Each recipe grows its own BERT."""
    table("Recipe", "BERT: tokens", "Loss", "As a Longformer, at once", "After 0.2M more")
    for recipe, millions in (("tuned", 2), ("classic", 20)):
        bert = bench.train("bert", "tiny", recipe, millions)
        long = bench.train("longformer", "tiny", recipe, 0.2, init=bert["run"], suffix="-grown")
        losses = bert["val_loss"], long["initial_val_loss"], long["val_loss"]
        row(recipe, f"{millions}M", *(f"{loss:.3f}" for loss in losses))


def downstream(bench: Bench, data: Path) -> None:
    pairs, *jobs = DOWNSTREAM[bench.name]
    tasks = (f"{task}{by}" for task, *_ in jobs for by in ("", ", by `Trainer`"))
    table("Model", "Recipe", "Tokens", "Minimal pairs", *tasks)
    for model, size, few, many in PARTS["tiny"][:2]:
        for recipe, millions in (("tuned", few), ("classic", few), ("classic", many)):
            trained = bench.train(model, size, recipe, millions)
            scores = run(*CORPUSMILL, "eval", trained["run"], "--pairs", data / pairs, "--json")
            cells = [with_error(json.loads(scores.out)["models"][0]["pairs"][0])]
            for task, train, test in jobs if model == "bert" else ():
                cells += finetuned(trained, task, data / train, data / test)
            row(model, recipe, f"{millions}M", *cells)


def finetuned(trained: dict, task: str, train: Path, test: Path) -> list[str]:
    """The peer gets the epochs, batch and rate that `finetune` chose."""
    out = Path(f"{trained['run']}-{task}")
    ours = corpusmill.finetune(trained["run"], train, task=task, test=test, out=out, quiet=True)
    recipe = json.loads((out / "corpusmill-run.json").read_text())["recipe"]
    chosen = (ours["epochs"], recipe["data"]["batch_size"], recipe["schedule"]["lr"], "fp32")
    script = (*program("jobs.trainer_finetuning"), trained["model"])
    with chdir(out):
        peer = run(*script, train, test, task, *chosen)
    return [with_error(ours), f"{json.loads(peer.out.splitlines()[-1])['accuracy']:.1%}"]


def with_error(result: dict) -> str:
    return f"{result['accuracy']:.1%} ± {100 * result['standard_error']:.1f}"


def main(text: str, work: str, seed: str, *parts: str) -> None:
    bench = Bench(Path(text).absolute(), Path(work).absolute(), int(seed))
    for part in parts:
        if part.startswith("downstream="):
            downstream(bench, Path(part.partition("=")[2]).absolute())
        elif part == "grown":
            grown(bench)
        else:
            compare(bench, part)


if __name__ == "__main__":
    main(*sys.argv[1:])
