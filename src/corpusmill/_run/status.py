"""Whether a call is at work on a run, and otherwise why the last one ended.

The terminal, `cache list` and the viewer all say what `status_of` gives. A call leaves three signs:

    .corpusmill-starting.json   a beat from its first moment, until it claims the run
    heartbeat.json              a beat for as long as it has the run
    ending.json                 why it gave the run up unfinished

A killed call can write nothing, so it is known by a beat that it has left behind.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.files import read_optional_json
from corpusmill._base.heartbeat import beating, is_beating
from corpusmill._run.folder import Run, RunState


class Ending(msgspec.Struct):
    """The content of ending.json."""

    state: Literal["stopped", "time-limit", "failed"]
    message: str  # The terminal has said this.

    @classmethod
    def of_error(cls, error: BaseException) -> "Ending":
        if isinstance(error, KeyboardInterrupt):
            return cls("stopped", "Stopped by Ctrl-C.")
        text = str(error)
        if not isinstance(error, CorpusmillError):
            text = f"{type(error).__name__}: {first_line(error)}."
        # A path may hold bytes that are not UTF-8.
        return cls("failed", text.encode(errors="backslashreplace").decode())


class Status(NamedTuple):
    state: str  # It is starting, preparing, training, finished, killed, or that of an `Ending`.
    message: str = ""
    checkpoint: str = ""  # This sentence says what a run that is cut short has kept.


def status_of(run: Run) -> Status:
    # They are read in the order in which a call writes them, or one could slip in between.
    is_starting, is_claimed = is_beating(run.starting), is_beating(run.beat)
    ending, state = read_optional_json(run.ending, Ending), run.read_state_or_new()
    if is_claimed:
        return Status("training" if state.recipe else "preparing")
    if state.has_ended:
        return Status("finished", _which_model(state))
    if is_starting:
        return Status("starting")
    if is_starting is False or is_claimed is False:
        again = "goes on" if run.committed_steps() else "starts the training again"
        why = f"Its process was killed, or its machine went away. The same command {again}."
        return Status("killed", why, last_checkpoint(run))
    ending = ending or Ending("stopped", "It has not recorded why it ended.")
    return Status(ending.state, ending.message, last_checkpoint(run))


def _which_model(state: RunState) -> str:
    assert state.finished
    step = state.finished.step_of_weights
    if not step:
        return "Training made it worse, so its model has the weights that it began with."
    return "" if step == state.steps else f"Its model is that of step {step:,}, which was the best."


def last_checkpoint(run: Run) -> str:
    steps = run.committed_steps()
    return f"Its last checkpoint is of step {steps[0]:,}." if steps else "It has no checkpoint."


@contextmanager
def starting(run: Run, names: Iterable[str | os.PathLike[str]]) -> Iterator[None]:
    """Make a run's folder before the slow imports, and remove it if the call never claims it.

    `names` are those of its inputs. No new folder must pass for one, be it missing or on the Hub.
    """
    new = list(takewhile(lambda path: not os.path.exists(path), (run.path, *run.path.parents)))
    with ExitStack() as stack:
        with suppress(CorpusmillError, OSError):  # The call meets it again, and reports it.
            run.read_state_or_new()  # This refuses a folder that is not ours to write in.
            is_in_use = is_beating(run.starting) or is_beating(run.beat)
            if not is_in_use and not any(Run(name).path in new for name in names):
                stack.callback(_remove_if_empty, new)
                stack.enter_context(beating(run.starting))
        yield


def _remove_if_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
