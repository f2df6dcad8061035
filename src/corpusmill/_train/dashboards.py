"""Other tools that are sent a run's metrics as they come: TensorBoard, and Weights & Biases."""

import os
import secrets
import time
from typing import Any

from corpusmill._base.errors import CorpusmillError, first_line, require
from corpusmill._base.files import read_optional_json, write_json
from corpusmill._base.hashing import digest
from corpusmill._parallel.launch import launch
from corpusmill._run.checkpoints import Restored
from corpusmill._run.folder import Run, RunState
from corpusmill._run.metrics import COUNTERS, INITIAL, Line
from corpusmill._train.callbacks import Callback
from corpusmill._train.settings import CallSettings

_FLUSH_SECONDS = 10
# By default the client sends the host's name, the command, git's state, the packages and more.
_ONLY_METRICS = {
    "console": "off",  # It would also take over the progress bar.
    "host": "",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class _Dashboard(Callback):
    """Only rank 0 has any."""

    def __init__(self, run: Run, state: RunState) -> None:
        self._run, self._state = run, state

    def add(self, values: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def on_log(self, line: Line) -> bool:
        scores = {name: value for name, value in line.items() if name not in COUNTERS}
        if initial := [name for name in scores if name.startswith(INITIAL)]:
            self.add({name.removeprefix(INITIAL): scores.pop(name) for name in initial}, 0)
        self.add(scores, line["step"])
        return False

    def on_stop(self, step: int, scores: Line) -> None:
        if scores:
            self.add(scores, step)


def _tensorboard(module: str) -> Any:
    return require(f"tensorboard.{module}", "tensorboard", "--tensorboard")


class _TensorBoard(_Dashboard):
    """`SummaryWriter` writes in a thread, which would die of a full disk with a traceback."""

    def on_start(self, restored: Restored) -> None:
        self._event = _tensorboard("compat.proto.event_pb2").Event
        path = self._run.path / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.corpusmill"
        path.parent.mkdir(exist_ok=True)
        self._writer = _tensorboard("summary.writer.record_writer").RecordWriter(path.open("wb"))
        self._flushed = time.monotonic()
        self._write(file_version="brain.Event:2")
        # This hides the steps that an earlier call logged after its last checkpoint.
        self._write(step=restored.step + 1, session_log={"status": "START"})

    def _write(self, **fields: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())

    def add(self, values: dict[str, float], step: int) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._write(step=step, summary={"value": scalars})
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self._writer.flush()
            self._flushed = time.monotonic()

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases(_Dashboard):
    """All calls on a run go into one run there."""

    def on_start(self, restored: Restored) -> None:
        wandb, run, recipe = _wandb(), self._run, self._state.recipe
        assert recipe
        try:
            self._remote = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "corpusmill"),
                id=_wandb_id(run, self._state.key, restored.step + 1),
                name=os.environ.get("WANDB_NAME", run.path.name),
                dir=run.path,
                config=_without_paths(recipe.options() | {"config": recipe.model.config}),
                resume="allow",
                reinit="create_new",
                settings=wandb.Settings(**_ONLY_METRICS),
            )
        except wandb.Error as error:
            raise _wandb_error(error) from None
        # Its own step may only rise, and ours goes back to the checkpoint after a kill.
        self._remote.define_metric("*", step_metric="step")

    def add(self, values: dict[str, float], step: int) -> None:
        self._remote.log(values | {"step": step})

    def close(self) -> None:
        self._remote.finish()


def _wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Its reports describe the machine.
    return require("wandb", "wandb", "--wandb")


def _wandb_error(error: Exception) -> CorpusmillError:
    return CorpusmillError(
        f"Weights & Biases refuses the run ({first_line(error)}). Run `wandb login`, set "
        "WANDB_MODE=offline, or leave out --wandb."
    )


def _wandb_id(run: Run, key: str, next_step: int) -> str:
    """A run that starts from its first step gets a new id, which its later calls find."""
    path = run.path / "wandb" / "id.json"
    id = read_optional_json(path, str)
    derived = digest(key, run.path.name)  # A stored run may have been logged under this.
    if not id and any(path.parent.glob(f"*-{derived}")):
        id = derived
    if not id or next_step == 1:
        id = secrets.token_hex(8)
    write_json(path, id)
    return id


def _without_paths(value: Any, key: str = "") -> Any:
    """Of a path, wherever it is in the settings, leave only the last part."""
    if isinstance(value, dict):
        return {name: _without_paths(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_paths(item, key) for item in value]
    if isinstance(value, str) and (os.path.isabs(value) or key.endswith(("model", "path"))):
        # Only --init is known to be a Hub name: a relative path may look like one from elsewhere.
        return os.path.basename(value.rstrip("/"))
    return value


def check_dashboards(settings: CallSettings) -> None:
    """Refuse a missing package or login at once, and not after tokenizing and the trials."""
    if (process := launch()) and process.rank:  # Only rank 0 writes to them.
        return
    if settings.tensorboard:
        _tensorboard("summary.writer.record_writer")
    if settings.wandb:
        wandb = _wandb()
        try:
            if wandb.setup().settings.mode not in ("offline", "dryrun", "disabled"):
                wandb.login(verify=True)
        except wandb.Error as error:
            raise _wandb_error(error) from None


def dashboards_for(run: Run, state: RunState, settings: CallSettings) -> list[Callback]:
    kinds = {_TensorBoard: settings.tensorboard, _WeightsAndBiases: settings.wandb}
    return [kind(run, state) for kind, is_wanted in kinds.items() if is_wanted]
