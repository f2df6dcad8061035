"""`gpu_speed.py DEVICE recipes|speed [MODEL...]`: the parts of `gpu.py` that measure training.

The text is the source code of Python, torch and transformers.
"""

import gc
import json
import statistics
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
import transformers

import corpusmill
from benchmarks.harness import (
    CORPUSMILL,
    in_empty_folder,
    program,
    row,
    run,
    table,
    write_texts,
)
from corpusmill._device.devices import matrix_rate
from corpusmill._model.building import fresh_model
from corpusmill._model.configs import config_from_dict
from corpusmill._model.families import FAMILIES
from corpusmill._model.operations import operations_per_token
from corpusmill._run.corpora import Corpora
from corpusmill._run.data import BatchLoader
from corpusmill._run.folder import Run
from corpusmill._train.objectives import loss_of

# The speed beside `Trainer` should be at least this, and the share of the matrix rate 45%.
TARGETS = {"gpt2": 1.2, "llama": 1.2, "bert": 1.5, "longformer": 3, "bigbird": 3}
STEPS, UNTIMED_STEPS = 10, 4
PEER_BYTES = 25_000_000_000  # A peer takes up to so much of a GPU while it compiles.


def prepare(device):
    folders = [Path(module.__file__).parent for module in (torch, transformers)]
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    files += sorted(path for folder in folders for path in folder.rglob("*.py"))
    size, vocab_size = (2e6, 2000) if device == "cpu" else (5e7, 32000)
    text = write_texts("text.jsonl", (path.read_text("utf-8", "replace") for path in files), size)
    flags = ("--vocab-size", vocab_size, "--sample-size", "20MB", "--out", "tokenizer")
    run(*CORPUSMILL, "tokenizer", text, *flags)
    run(*CORPUSMILL, "prepare", text, "--tokenizer", "tokenizer", "--out", "corpus")


def our_run(device, model, size):
    """Start a run of days, so that it compiles. Return its speed and its state."""
    speeds = []

    def note(line):
        speeds.append(line["tokens_per_second"])
        return len(speeds) < STEPS

    # The classic recipe has the peer's optimizer and mask rate.
    options = {"size": size, "steps": 100_000, "recipe": "classic", "validation_fraction": 0}
    corpusmill.train("corpus", model, model, device=device, callback=note, **options)
    gc.collect()
    torch.cuda.empty_cache()
    return statistics.median(speeds[UNTIMED_STEPS:]), Run(model).read_state()


def peers_speeds(device, models, size):
    """Return `Trainer`'s best way for each model, and its speed. Only compiling overlaps."""
    room = 1 if device == "cpu" else max(1, torch.cuda.mem_get_info()[1] // PEER_BYTES)
    # Those that do not compile take no memory while they wait.
    long = [model for model in models if FAMILIES[model].has_long_rows]
    short = [model for model in models if model not in long]
    groups = [short[start : start + room] for start in range(0, len(short), room)] or [[]]
    groups[-1] += long
    found = {}
    for group in groups:
        command = [*program("training.trainer_speed"), "corpus"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        peers = {x: subprocess.Popen([*command, x, size, device], **pipes) for x in group}
        for peer in peers.values():
            next(line for line in peer.stdout if line == "ready\n")
        for model, peer in peers.items():
            speeds = json.loads(peer.communicate("\n")[0].splitlines()[-1])
            print(f"`Trainer`, {model}: {speeds}")
            found[model] = max(speeds.items(), key=lambda item: item[1])
    return found


def share_of_matrix_rate(device, state, tokens_per_second):
    recipe = state.recipe
    with torch.device("meta"):
        built = fresh_model(config_from_dict(recipe.model.config), 0)
    loader = BatchLoader(recipe, Corpora.open("corpus").members, range(recipe.data.batch_size))
    target_share = loss_of(recipe.objective, recipe.data).target_share()
    operations = tokens_per_second * operations_per_token(built, loader.batch(1), target_share)
    return operations / matrix_rate(torch.device(device), state.execution.precision, is_peak=True)


def speed(device, *models):
    prepare(device)
    size, models = "tiny" if device == "cpu" else "base", models or tuple(TARGETS)
    peers = peers_speeds(device, models, size)
    table("Model", "Computed as", "Tokens/s", "`Trainer`", "Times", "Target", "Of the matrix rate")
    for model in models:
        (ours, state), (way, theirs) = our_run(device, model, size), peers[model]
        row(
            *(f"{model}, {size}", state.execution.describe(), f"{ours:,.0f}"),
            *(f"{theirs:,.0f} ({way})", f"{ours / theirs:.2f}", TARGETS[model]),
            f"{share_of_matrix_rate(device, state, ours):.0%}",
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


def main(device, part, *models):
    with in_empty_folder():
        recipes(device) if part == "recipes" else speed(device, *models)


if __name__ == "__main__":
    main(*sys.argv[1:])
