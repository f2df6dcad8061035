"""One call of `train`: pick the run up where it stands, and take it as far as time allows."""

import signal
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import plain_os_errors
from corpusmill._base.files import shown
from corpusmill._base.hashing import digest
from corpusmill._base.settings import build
from corpusmill._base.units import MB
from corpusmill._corpus import open_corpus
from corpusmill._store.folder import Folder, Pin
from corpusmill._train import estimate, finished, models, setup
from corpusmill._train.heartbeat import Heartbeat
from corpusmill._train.learner import Learner
from corpusmill._train.loop import Loop
from corpusmill._train.metrics import read_metrics
from corpusmill._train.run import Record, Run
from corpusmill._train.settings import RecipeSettings, SessionSettings
from corpusmill._train.stopping import Clock

_SLOW_DRIVE = 20 * MB  # bytes a second, assumed until a save has been timed


def train(
    folder: Folder,
    fingerprint: str | None,
    options: Mapping[str, Any],
    console: Console,
    began: float,
) -> dict[str, Any]:
    settings, session = build(RecipeSettings, options), build(SessionSettings, options)
    run, clock = Run(session.out), Clock(session, began)
    with plain_os_errors(run), models.library_silenced(), torch.random.fork_rng(devices=[]):
        record = run.record_or_new()
        plan = setup.plan(
            open_corpus(folder, fingerprint), run, record, settings, session.steps, console
        )
        is_done = (
            record.finished is not None and record.finished.steps == plan.steps == record.steps
        )
        if is_done and finished.is_whole(run, record):
            if not session.dry_run:
                plan.tokenizer.save(run.tokenizer)
                run.save(record)
            console.say(f"{run} is finished at step {plan.steps:,}. Raise --steps to train on.")
            return _result(run, record, "finished", plan.steps)
        if session.dry_run:
            return _dry_run(run, record, plan, session, clock, console)
        if not run.marker.exists():
            run.save(record)
        with Heartbeat(run, console) as heartbeat:
            run.sweep()
            step = _train(run, record, plan, session, clock, heartbeat, console)
    if step == plan.steps:
        console.say(f"Finished. The model is in {shown(run.model)}.")
        return _result(run, record, "finished", step)
    console.say(
        f"Stopped after step {step:,} of {plan.steps:,}. The same command goes on from there."
    )
    if clock.signal:
        signal.raise_signal(clock.signal)  # now that the run is safe, end as was asked
    return _result(run, record, "stopped", step)


def _pick_up(
    run: Run,
    record: Record,
    plan: setup.Plan,
    session: SessionSettings,
    clock: Clock,
    console: Console,
) -> tuple[Learner, Loop, int]:
    """The learner as the run left it, its loop, and the memory needed. Nothing is written."""
    saved = record.choices if record.has_saved else None
    learner, memory = setup.build_learner(plan, saved, session, console)
    record.recipe, record.corpus = plan.recipe, plan.facts()
    loop = Loop(run, record, plan, learner, clock, console)
    if not loop.done and plan.recipe.init:
        models.take_weights(learner.model, plan.recipe.init, console)
    record.steps, record.parameters = plan.steps, estimate.parameters(learner)
    record.choices = learner.choices
    return learner, loop, memory


def _train(
    run: Run,
    record: Record,
    plan: setup.Plan,
    session: SessionSettings,
    clock: Clock,
    heartbeat: Heartbeat,
    console: Console,
) -> int:
    learner, loop, _ = _pick_up(run, record, plan, session, clock, console)
    plan.tokenizer.save(run.tokenizer)
    run.save(record)
    Folder(plan.corpus.path).pin(digest(str(run.path)), Pin(str(run.path), plan.corpus.fingerprint))
    estimate.announce(run, plan, learner, console)
    if loop.done:
        console.say(f"Going on from the checkpoint of step {loop.done:,}.")
    clock.saved(estimate.checkpoint_size(learner) / _SLOW_DRIVE)
    with clock.catching_signals():
        loop.train(session, heartbeat)
        if loop.done == plan.steps:
            finished.finish(run, record, learner.model, plan.tokenizer, console)
    return loop.done


def _dry_run(
    run: Run,
    record: Record,
    plan: setup.Plan,
    session: SessionSettings,
    clock: Clock,
    console: Console,
) -> dict[str, Any]:
    learner, loop, memory = _pick_up(run, record, plan, session, clock, console)
    estimate.announce(run, plan, learner, console)
    figures = estimate.dry_run(plan, learner, loop.done, memory, console)
    return _result(run, record, "dry-run", loop.done) | figures


def _result(run: Run, record: Record, status: str, step: int) -> dict[str, Any]:
    result: dict[str, Any] = {"run": str(run.path), "status": status, "step": step}
    result |= {"steps": record.steps, "parameters": record.parameters}
    if choices := record.choices:
        result |= {name: getattr(choices, name) for name in choices.__struct_fields__}
    for name in ("loss", "val_loss"):
        last = deque((line[name] for line in read_metrics(run) if name in line), maxlen=1)
        result[name] = last[0] if last else None
    return result | {"model": str(run.model) if status == "finished" else None}
