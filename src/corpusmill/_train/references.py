"""The log-probabilities that DPO compares with: those of the model that the run began with.

They are measured before training and kept in the run, so no second model is needed. Each line of
references.jsonl has the pairs that a step is the first to meet, and step 0 has the held-out ones.
"""

import math
from collections.abc import Iterator
from contextlib import suppress

import msgspec
import torch

from corpusmill._base.console import Console
from corpusmill._base.files import read_bytes, write_bytes
from corpusmill._model.building import weights_digest
from corpusmill._model.families import Batch
from corpusmill._run.adapting import require_same_init
from corpusmill._run.folder import Run, RunState
from corpusmill._train.preferences import LogProbabilities, Preferences
from corpusmill._train.spec import RunSpec
from corpusmill._train.starting import start
from corpusmill._train.step import Trainer, count_rows, take_rows
from corpusmill._train.stopping import Clock


class _Line(msgspec.Struct):
    key: str  # It covers the recipe and the weights of --init.
    step: int
    pairs: LogProbabilities


def measure_references(
    trainer: Trainer, spec: RunSpec, run: Run, state: RunState, clock: Clock, console: Console
) -> None:
    """Give the objective all that the run will need, or as much as the time limit allows.

    All ranks call this, before a checkpoint is restored.
    """
    objective, ranks = trainer.objective, spec.strategy.ranks
    assert isinstance(objective, Preferences)
    last = spec.steps
    if len(spec.corpora.members) == 1:  # After one pass, no pair is new.
        last = min(last, math.ceil(len(spec.loader.rows) / spec.recipe.batch_size))

    def stored() -> list[_Line]:
        key = spec.recipe.key + state.init_digest
        return ranks.on_rank0(lambda: [x for x in _read(run) if x.key == key], list[_Line])

    lines = stored() if state.has_saved else []
    if len(lines) <= last:
        start(trainer, spec, console)
        if not spec.recipe.lora:
            expected = state.init_digest if state.has_saved else ""
            found = weights_digest(trainer.model)
            state.init_digest = require_same_init(found, spec.recipe, expected)
        lines = stored()
        # Writing the file anew drops a torn last line, which would hide those after it.
        ranks.on_rank0(lambda: write_bytes(run.references, _encode(lines)))
    known = objective.references = {key: x for line in lines for key, x in line.pairs.items()}

    with console.progress("Scoring the pairs", last + 1, len(lines)) as show_progress:
        for step in range(len(lines), last + 1):
            if ranks.any(clock.is_time_up()):
                return
            measured: LogProbabilities = {}
            for batch in _batches_of(step, spec):
                for part in ranks.all_gather(_measure(trainer, objective, batch), LogProbabilities):
                    measured |= {key: values for key, values in part.items() if key not in known}
            known |= measured
            with ranks.independently():
                if ranks.is_rank0:
                    with run.references.open("ab") as file:
                        key = spec.recipe.key + state.init_digest
                        file.write(_encode([_Line(key, step, measured)]))
            show_progress(step + 1, f"those of step {step:,} of {last:,}")


def _encode(lines: list[_Line]) -> bytes:
    return msgspec.json.Encoder().encode_lines(lines)


def _read(run: Run) -> Iterator[_Line]:
    with suppress(FileNotFoundError, ValueError):
        for step, text in enumerate(read_bytes(run.references).splitlines()):
            line = msgspec.json.decode(text, type=_Line)
            if line.step != step:
                return
            yield line


def _batches_of(step: int, spec: RunSpec) -> list[Batch]:
    """Return this rank's rows, as a step or an evaluation will be given them."""
    if step:
        return [spec.loader.batch(step)]
    held_out = [*spec.loader.validation_batches_by_corpus(), spec.loader.validation_batch]
    local_rows = spec.strategy.local_rows
    return [take_rows(rows, local_rows(count_rows(rows))) for rows in held_out if rows]


@torch.no_grad()
def _measure(trainer: Trainer, objective: Preferences, batch: Batch) -> LogProbabilities:
    def work() -> LogProbabilities:
        measured: LogProbabilities = {}
        for rows, _ in trainer.micro_batcher.split(batch):
            keys = objective.keys_of(rows)
            values = trainer.forward(
                objective.packed(rows, list(keys)),
                lambda model, inputs: {"": objective.log_probabilities(model, inputs)},
            )[""]
            measured |= zip(keys.values(), map(tuple, values.tolist()), strict=True)
        return measured

    trainer.model.eval()
    return trainer.micro_batcher.retry_if_out_of_memory(work)
