"""What a run will take in disk, memory and time, for its first message and for --dry-run."""

import shutil
import sys
from typing import Any

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import format_duration, format_size, plural
from corpusmill._inspect.summary import padding_warning
from corpusmill._parallel.shards import count_parameters, full_numel
from corpusmill._run.checkpoints import KEPT
from corpusmill._run.folder import Run
from corpusmill._run.recipe import Recipe
from corpusmill._train.autotune.build import time_a_step
from corpusmill._train.diagnosis import warn_of_many_passes
from corpusmill._train.optimizers import optimizer_of, total_state_bytes
from corpusmill._train.spec import RunSpec
from corpusmill._train.step import Trainer, count_tokens

_TIMED_SECONDS = 1.5  # A dry run takes steps for this long, and as long again for passes alone.


def checkpoint_bytes(model: Any, recipe: Recipe) -> int:
    weights = 4 * _count_trained(model) if recipe.lora else _weight_bytes(model)
    return weights + total_state_bytes(model, optimizer_of(recipe), full_numel)


def _count_trained(model: Any) -> int:
    return sum(full_numel(p) for p in model.parameters() if p.requires_grad)


def _weight_bytes(model: Any) -> int:
    return 4 * count_parameters(model)


def _disk_bytes(model: Any, recipe: Recipe) -> int:
    """Count the kept checkpoints, the one from before the decay, one being written, and model/."""
    return (KEPT + 2) * checkpoint_bytes(model, recipe) + _weight_bytes(model)


def announce(spec: RunSpec, trainer: Trainer, console: Console) -> None:
    """Say what is about to be trained, and warn of lost text and of much padding."""
    recipe, mixture = spec.recipe, spec.loader.rows
    trained_rows = spec.steps * recipe.batch_size
    documents = sum(map(len, spec.corpora.members))
    execution = trainer.micro_batcher.execution
    console.say(
        f"{recipe.model}: {count_parameters(trainer.model):,} parameters, {execution.describe()}.\n"
        f"{plural(spec.steps, 'step')} of {plural(recipe.batch_size, 'row')} of {recipe.seq_len:,} "
        f"tokens: {trained_rows / len(mixture):.3g} passes over the text, whose "
        f"{plural(documents, 'document')} fill {plural(len(mixture), 'such row')}."
    )
    if recipe.lora:
        console.say(
            f"With --lora, {_count_trained(trainer.model):,} of the parameters are trained."
        )
    if spec.steps + recipe.earlier_steps < recipe.warmup_steps:
        console.say(
            f"The run ends within its warm-up of {recipe.warmup_steps:,} steps, so it misses "
            "its rate. If this is no test, train for longer or lower --warmup-steps."
        )
    for rows, rate in zip(mixture.parts, mixture.rates, strict=True):
        folder, account = rows.documents.folder, rows.source.plan.account
        if len(mixture.parts) > 1:
            epochs = trained_rows * float(rate) / len(rows)
            console.say(f"  {folder}: {float(rate):.1%} of the rows, {epochs:.3g} passes over it.")
        if lost := account.losses():
            tell = console.warn if account.is_heavy_loss() else console.say
            tell(f"in {folder}, {lost}. `corpusmill show` tells more.")
        can_pack = bool(recipe.attention and recipe.attention.keeps_documents_apart)
        # The padding of a pair is never computed.
        if not recipe.preference and (padding := padding_warning(rows, can_pack)):
            console.warn(f"in {folder}, {padding}")
    warn_of_many_passes(spec, console)
    if spec.loader.validation_batch is None and recipe.validation_fraction:
        console.say(
            "No document fell into the validation split, so no validation loss is measured."
        )


def room_for_checkpoints(run: Run, model: Any, recipe: Recipe, console: Console) -> int:
    """Count the checkpoints that the disk can keep, beside one being written and the model."""
    disk = shutil.disk_usage(run.path)
    if not disk.total:  # Some mounted drives do not tell.
        return sys.maxsize
    used = sum(path.stat().st_size for path in run.checkpoints.glob("*/*"))
    each, final = checkpoint_bytes(model, recipe), _weight_bytes(model)
    room = (disk.free + used - final) // each - 1
    if room < 1:
        raise CorpusmillError(
            f"Two checkpoints and the model need {format_size(2 * each + final)}, and the disk of "
            f"{run} has {format_size(disk.free + used)} for them. Make room, or name another --out."
        )
    if room <= KEPT:
        console.say(
            f"The disk has room to keep only {plural(room, 'checkpoint')} of {format_size(each)}."
        )
    return room


def dry_run(
    spec: RunSpec, trainer: Trainer, step: int, memory: int, console: Console
) -> dict[str, Any]:
    """Print and return what the steps after `step` will take. This spoils the trainer."""
    batch = spec.loader.batch(step + 1)
    seconds = time_a_step(trainer, batch, _TIMED_SECONDS)
    tokens = spec.strategy.sum_on_host(count_tokens(batch))
    steps_left, speed = spec.steps - step, tokens / seconds
    disk = _disk_bytes(trainer.model, spec.recipe)
    where = " on each rank" if spec.strategy.name else ""
    console.say(
        f"Memory: about {format_size(memory)} for the model, its optimizer and its activations"
        f"{where}.\n"
        f"Disk: up to {format_size(disk)}; "
        f"a checkpoint is {format_size(checkpoint_bytes(trainer.model, spec.recipe))}.\n"
        f"Time: {format_duration(steps_left * seconds)} for {plural(steps_left, 'step')}, "
        f"measured at {speed:,.0f} tokens/s. Nothing was trained."
    )
    return {
        "memory": memory,
        "disk": disk,
        "seconds": steps_left * seconds,
        "tokens_per_second": speed,
    }
