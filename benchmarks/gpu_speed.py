"""`gpu_speed.py DEVICE MODEL|recipes`: the parts of `gpu.py` that measure training.

The text is the source code of Python, torch and transformers.
"""

import json
import statistics
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from harness import CORPUSMILL, HERE, in_empty_folder, row, run, table, write_texts

from corpusmill._device.devices import matrix_rate
from corpusmill._model.building import fresh_model
from corpusmill._model.configs import config_from_dict
from corpusmill._model.operations import operations_per_token
from corpusmill._run.corpora import Corpora
from corpusmill._run.data import BatchLoader
from corpusmill._run.folder import Run
from corpusmill._train.objectives import loss_of

# The speed beside `Trainer` should be at least this, and the share of the matrix rate 45%.
TARGETS = {"gpt2": 1.2, "llama": 1.2, "bert": 1.5, "longformer": 3, "bigbird": 3}
STEPS, UNTIMED_STEPS = 10, 4


def prepare(device):
    folders = [Path(module.__file__).parent for module in (torch, transformers)]
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    files += sorted(path for folder in folders for path in folder.rglob("*.py"))
    size, vocab_size = (2e6, 2000) if device == "cpu" else (2e8, 32000)
    text = write_texts("text.jsonl", (path.read_text("utf-8", "replace") for path in files), size)
    flags = ("--vocab-size", vocab_size, "--sample-size", "20MB", "--out", "tokenizer")
    run(*CORPUSMILL, "tokenizer", text, *flags)
    run(*CORPUSMILL, "prepare", text, "--tokenizer", "tokenizer", "--out", "corpus")


def lines_of(folder):
    path = Path(folder, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def our_speed(device, model):
    """Start a run of days, so that it compiles, and end it after a few steps."""
    command = ("train", "corpus", "--model", model, "--device", device, "--out", "run")
    command += ("--size", "tiny" if device == "cpu" else "base", "--steps", "100000")
    # The classic recipe has the peer's optimizer and mask rate.
    with subprocess.Popen([*CORPUSMILL, *command, "--recipe", "classic"]) as process:
        while len(lines_of("run")) < STEPS:
            if process.poll() is not None:
                sys.exit("The run has failed.")
            time.sleep(0.2)
        process.kill()
    return statistics.median(x["tokens_per_second"] for x in lines_of("run")[UNTIMED_STEPS:])


def peers_speed(device, precision):
    """Give `Trainer` its best way. Not all models compile, and BigBird fails under autocast."""
    found = {}
    for way in ((precision, "compiled"), (precision, "eager"), ("fp32", "eager")):
        if way[0] != precision and found:
            break
        command = [sys.executable, HERE / "trainer_speed.py", "corpus", "run", device, *way]
        with suppress(subprocess.SubprocessError):
            seconds = 170 if "compiled" in way else 80
            printed = subprocess.check_output([*command, f"{STEPS}"], timeout=seconds)
            found[", ".join(way)] = float(printed.split()[-1])
    return max(found.items(), key=lambda item: item[1])


def speed(device, model):
    prepare(device)
    ours, state = our_speed(device, model), Run("run").read_state()
    recipe, execution = state.recipe, state.execution
    way, theirs = peers_speed(device, execution.precision)
    with torch.device("meta"):
        built = fresh_model(config_from_dict(recipe.model.config), 0)
    rows = BatchLoader(recipe, Corpora.open("corpus").members, range(recipe.data.batch_size)).batch(
        1
    )
    operations = ours * operations_per_token(
        built, rows, loss_of(recipe.objective, recipe.data).target_share()
    )
    share = operations / matrix_rate(torch.device(device), execution.precision, is_peak=True)
    table("Model", "Computed as", "Tokens/s", "`Trainer`", "Times", "Target", "Of the matrix rate")
    row(
        *(f"{model}, {recipe.model.size}", execution.describe(), f"{ours:,.0f}"),
        *(f"{theirs:,.0f} ({way})", f"{ours / theirs:.2f}", TARGETS[model], f"{share:.0%}"),
    )


def recipes(device):
    prepare(device)
    size, tokens = ("tiny", "100000") if device == "cpu" else ("small", "30M")
    table("Model", "Recipe", "Tokens", "Validation loss", "Skipped steps", "Seconds")
    for model in ("gpt2", "bert"):
        for recipe in ("tuned", "classic"):
            flags = ("--model", model, "--size", size, "--tokens", tokens, "--recipe", recipe)
            flags += ("--device", device, "--out", f"{model}-{recipe}", "--json")
            measured = run(*CORPUSMILL, "train", "corpus", *flags, "--validation-fraction", 0.02)
            result = json.loads(measured.out)
            figures = f"{result['val_loss']:.3f}", result["skipped_steps"], round(measured.seconds)
            row(f"{model}, {size}", recipe, tokens, *figures)


def main(device, part):
    with in_empty_folder():
        recipes(device) if part == "recipes" else speed(device, part)


if __name__ == "__main__":
    main(*sys.argv[1:])
