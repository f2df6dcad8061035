"""What a run will take in disk, memory and time, for its checkpoints and for --dry-run."""

import shutil
import sys
from typing import Any

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import format_duration, format_size, plural
from corpusmill._model.lora import has_adapters
from corpusmill._parallel.shards import count_parameters, full_numel
from corpusmill._run.checkpoints import KEPT
from corpusmill._run.data import RunData
from corpusmill._run.folder import Run
from corpusmill._run.recipe import Recipe
from corpusmill._train.autotune.build import time_a_step
from corpusmill._train.micro_batches import count_tokens
from corpusmill._train.optimizers import optimizer_of, total_state_bytes
from corpusmill._train.step import Trainer

_TIMED_SECONDS = 1.5  # A dry run takes steps for this long, and as long again for passes alone.


def checkpoint_bytes(model: Any, recipe: Recipe) -> int:
    weights = 4 * count_trained(model) if has_adapters(model) else _weight_bytes(model)
    return weights + total_state_bytes(model, optimizer_of(recipe.optimizer), full_numel)


def count_trained(model: Any) -> int:
    return sum(full_numel(p) for p in model.parameters() if p.requires_grad)


def _weight_bytes(model: Any) -> int:
    return 4 * count_parameters(model)


def _disk_bytes(model: Any, recipe: Recipe) -> int:
    """Count the kept checkpoints, the one from before the decay, one being written, and model/."""
    return (KEPT + 2) * checkpoint_bytes(model, recipe) + _weight_bytes(model)


def room_for_checkpoints(run: Run, model: Any, each: int, console: Console) -> int:
    """Count the checkpoints of this size that fit, beside one being written and the model."""
    disk = shutil.disk_usage(run.path)
    if not disk.total:  # Some mounted drives do not tell.
        return sys.maxsize
    used = sum(path.stat().st_size for path in run.checkpoints.glob("*/*"))
    final = _weight_bytes(model)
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
    data: RunData, trainer: Trainer, step: int, steps: int, memory: int, console: Console
) -> dict[str, Any]:
    """Print and return what the steps after `step` will take. This spoils the trainer."""
    batch = data.loader.batch(step + 1)
    seconds = time_a_step(trainer, batch, _TIMED_SECONDS)
    tokens = trainer.strategy.sum_on_host(count_tokens(batch))
    steps_left, speed = steps - step, tokens / seconds
    disk = _disk_bytes(trainer.model, data.recipe)
    where = " on each rank" if trainer.strategy.name else ""
    console.say(
        f"Memory: about {format_size(memory)} for the model, its optimizer and its activations"
        f"{where}.\n"
        f"Disk: up to {format_size(disk)}; "
        f"a checkpoint is {format_size(checkpoint_bytes(trainer.model, data.recipe))}.\n"
        f"Time: {format_duration(steps_left * seconds)} for {plural(steps_left, 'step')}, "
        f"measured at {speed:,.0f} tokens/s. Nothing was trained."
    )
    return {
        "memory": memory,
        "disk": disk,
        "seconds": steps_left * seconds,
        "tokens_per_second": speed,
    }
