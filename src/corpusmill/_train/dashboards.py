"""Other tools that are sent a run's metrics as they come: TensorBoard, and Weights & Biases."""

import os
from typing import Protocol

import msgspec

from corpusmill._base.errors import CorpusmillError, first_line, require
from corpusmill._base.hashing import digest
from corpusmill._train.recipe import Recipe, public_name
from corpusmill._train.run import Run
from corpusmill._train.settings import CallSettings


class Dashboard(Protocol):
    def add(self, values: dict[str, float], step: int) -> None: ...

    def close(self) -> None: ...


class _TensorBoard(Dashboard):
    def __init__(self, run: Run, next_step: int) -> None:
        module = require("torch.utils.tensorboard", "tensorboard", "--tensorboard")
        self._writer = module.SummaryWriter(run.path / "tensorboard", purge_step=next_step)

    def add(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases(Dashboard):
    """All calls on a run go into one run there."""

    def __init__(self, run: Run, recipe: Recipe) -> None:
        wandb = require("wandb", "wandb", "--wandb")
        names = {
            "model": public_name(recipe.model),
            "init": recipe.init and public_name(recipe.init),
        }
        try:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "corpusmill"),
                id=digest(recipe.key, run.path.name),
                name=os.environ.get("WANDB_NAME", run.path.name),
                dir=run.path,
                config=msgspec.to_builtins(recipe) | names,
                resume="allow",
                reinit="create_new",
                settings=wandb.Settings(console="off"),  # It would take over the progress bar.
            )
        except wandb.Error as error:
            raise CorpusmillError(
                f"Weights & Biases refuses the run ({first_line(error)}). Run `wandb login`, set "
                "WANDB_MODE=offline, or leave out --wandb."
            ) from None
        # Its own step may only rise, and ours goes back to the checkpoint after a kill.
        self._run.define_metric("*", step_metric="step")

    def add(self, values: dict[str, float], step: int) -> None:
        self._run.log(values | {"step": step})

    def close(self) -> None:
        self._run.finish()


def open_dashboards(
    run: Run, recipe: Recipe, settings: CallSettings, next_step: int
) -> list[Dashboard]:
    dashboards: list[Dashboard] = [_TensorBoard(run, next_step)] if settings.tensorboard else []
    return [*dashboards, _WeightsAndBiases(run, recipe)] if settings.wandb else dashboards
