"""`train`: from its options to a job for the driver, and from the run to its result."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from msgspec import to_builtins

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path
from corpusmill._base.hashing import digest
from corpusmill._base.settings import flag
from corpusmill._corpus import Corpus
from corpusmill._device.devices import reusing_memory
from corpusmill._run.card_files import refresh_card
from corpusmill._run.changes import free_folder
from corpusmill._run.commands import Invocation, command_from_model, write_options
from corpusmill._run.corpora import Corpora
from corpusmill._run.folder import Run, RunState
from corpusmill._run.metrics import (
    INITIAL,
    count_skipped,
    is_extra,
    last_lines,
    lines_up_to,
    read_metrics,
    tokens_trained,
)
from corpusmill._run.model_folders import has_whole_model
from corpusmill._run.recipe import Transfer
from corpusmill._run.saved_model import has_finished_model
from corpusmill._train import answering, budget, estimate
from corpusmill._train.call import Call, open_call
from corpusmill._train.callbacks import UserFunction
from corpusmill._train.corpus_job import CorpusJob, useful_steps_of
from corpusmill._train.defaults import Sizing
from corpusmill._train.fit import fit, resume, write_run_files
from corpusmill._train.resolving import resolve
from corpusmill._train.settings import TrainOptions
from corpusmill._train.shortage import find_shortage


def train(
    corpora: Any,
    options: TrainOptions,
    console: Console,
    began: float,
    callback: UserFunction | None = None,
) -> dict[str, Any]:
    """Train on what `Corpora.open` takes. Return what `--json` prints."""
    corpora = list(corpora) if isinstance(corpora, Iterator) else corpora
    invocation = Invocation("train", {"corpus": _as_typed(corpora)}, options)
    with open_call(options.call, console, began, invocation=invocation) as call:
        return train_in(call, corpora, options, callback)


def _as_typed(corpora: Any) -> list[str]:
    """Write what `Corpora.open` takes as the arguments of the command."""

    def word(item: Any) -> str:
        if isinstance(item, tuple | list):
            return ":".join(map(word, item))
        return display_path(item.path) if isinstance(item, Corpus) else str(item)

    if isinstance(corpora, str | Corpus) or not isinstance(corpora, Iterable):
        return [word(corpora)]
    return list(map(word, corpora.items() if isinstance(corpora, Mapping) else corpora))


def train_in(
    call: Call,
    corpora: Any,
    options: TrainOptions,
    callback: UserFunction | None,
    share: float = 1.0,
) -> dict[str, Any]:
    """A caller that gives only a `share` of its input gets a `TextShortageError` if more is due."""
    run, state, ranks, settings = call.run, call.state, call.ranks, call.settings
    with reusing_memory(settings.device, settings.parallel):
        job = _job(call, ranks.local_rank0_first(lambda: Corpora.open(corpora)), options, share)
        if ranks.on_rank0(
            lambda: job.asked_steps == state.steps and has_finished_model(run, state)
        ):
            _tell_of_finished_run(call, job)
            return _result(call, "finished", state.steps)
        ranks.on_rank0(lambda: _refuse_without_checkpoints(call, job.asked_steps))
        done = max(ranks.on_rank0(run.committed_steps), default=0)
        # A run whose checkpoints are missing cannot tell where it is, and `fit` will refuse it.
        if share < 1 and (done or not state.has_saved):
            shortage = find_shortage(call, job.data, done, job.asked_steps)
            if shortage and not (settings.dry_run and done):  # A dry run leaves a run as it is.
                raise shortage
        if settings.dry_run:
            return _dry_run(call, job)
        step = fit(call, job, callback)
        if step < state.steps and job.is_pausing():
            assert job.stop_for_text.shortage
            raise job.stop_for_text.shortage
    return _result(call, "finished" if step == state.steps else "stopped", step)


def _job(call: Call, corpora: Corpora, options: TrainOptions, share: float) -> CorpusJob:
    run, state, ranks, ledger = call.run, call.state, call.ranks, call.ledger
    plan, sizing = None, Sizing.given(options)
    if ledger and not ranks.on_rank0(lambda: run.has_saved(state)):
        call.refuse_unasked_cpu()
        whole, seconds = replace(corpora, share=share), ranks.on_rank0(ledger.left)
        plan = budget.plan_size(whole, options, seconds, ranks, call.console)
        size = plan.chosen.size if budget.chooses_size(options) else sizing.size
        sizing = Sizing(size, max(1, plan.chosen.tokens))
    data, strategy, steps = ranks.local_rank0_first(lambda: resolve(call, corpora, options, sizing))
    most = useful_steps_of(data, share)
    if ledger and not plan:
        steps = ranks.on_rank0(lambda: budget.steps_of_kept_run(run, state, ledger, most))
    elif plan and most:
        # The plan counts tokens, which give a few steps more or fewer than whole passes of rows.
        useful = (data.recipe.data.useful_passes or 0) * whole.tokens_of_a_pass
        steps = most if plan.chosen.tokens >= int(useful) else min(steps, most)

    names = ("parallel", "eval_every", "micro_batch_size", "dry_run")
    shared = {flag(name): getattr(call.settings, name) for name in names} | {"--steps": steps}
    ranks.require_same(shared | {"the corpus or the model's options": digest(data.recipe)})
    eval_every = options.given_in(options.call).get("eval_every")
    shows_plan = call.settings.dry_run or budget.chooses_size(options)
    return CorpusJob(call, data, strategy, steps, eval_every, plan if shows_plan else None, share)


def _refuse_without_checkpoints(call: Call, asked_steps: int) -> None:
    run, state = call.run, call.state
    if not state.has_ended or run.committed_steps() or not run.model.is_dir():
        return
    if not has_whole_model(run, state):
        raise CorpusmillError(
            f"{display_path(run.model)} is damaged, and {run} has no checkpoint to mend it from. "
            "If a drive is still uploading, wait and try again. To start over, name another --out."
        )
    raise CorpusmillError(
        f"{run} is finished at step {state.steps:,}. {_how_to_train_on(call, asked_steps)}"
    )


def _how_to_train_on(call: Call, asked_steps: int) -> str:
    run, state = call.run, call.state
    if run.committed_steps() or not call.invocation:
        length = "--budget" if call.ledger else flag(call.settings.length or "steps")
        return f"Raise {length} to train on."
    more = max(0, asked_steps - state.steps)
    return (
        "It has no checkpoints, so it cannot train on. Start a new run from its model, with "
        f"--init {run} and another --out:\n  "
        + command_from_model(run, state, call.invocation, free_folder(run.path), more)
    )


def _tell_of_finished_run(call: Call, job: CorpusJob) -> None:
    run, state, console = call.run, call.state, call.console
    if not call.settings.dry_run:
        state.corpus = job.corpus_info()
        call.ranks.on_rank0(lambda: write_run_files(call, job))
        call.ranks.on_rank0(lambda: write_options(run, state, console))
        call.ranks.on_rank0(lambda: refresh_card(run, state, console))
    advice = job.last_words() or _how_to_train_on(call, state.steps)
    console.say(f"{run} is finished at step {state.steps:,}. {advice}")
    if state.finished and state.finished.step == 0:
        job.say_that_it_failed()


def _dry_run(call: Call, job: CorpusJob) -> dict[str, Any]:
    call.refuse_unasked_cpu()
    trainer, memory, _, restored = resume(call, job)
    step, steps = restored.step, call.state.steps
    figures = estimate.dry_run(job.data, trainer, step, steps, memory, call.console)
    if job.plan:
        figures["sizes"] = job.plan.as_json()
    return _result(call, "dry-run", step) | figures


def _result(call: Call, status: str, step: int) -> dict[str, Any]:
    return call.ranks.on_rank0(lambda: _read_result(call.run, call.state, status, step))


def _read_result(run: Run, state: RunState, status: str, step: int) -> dict[str, Any]:
    result: dict[str, Any] = {"run": str(run.path), "status": status, "step": step}
    result |= {"steps": state.steps, "parameters": state.parameters}
    if state.execution:
        result |= state.execution.as_json()
    lines = read_metrics(run)
    last = last_lines(lines)
    assert state.recipe
    result["tokens"] = tokens_trained(last.get("step", {}), state.recipe)
    result["skipped_steps"] = count_skipped(lines)
    result |= {"recipe": state.recipe.name, "size": state.recipe.model.size}
    if state.corpus and state.corpus.samples and not state.corpus.other_paths:
        result["sample"] = to_builtins(state.corpus.samples[0])
    best_step = state.finished.step if status == "finished" and state.finished else None
    if best_step is not None:
        result["best_step"] = best_step
        last = last_lines(lines_up_to(lines, best_step))
    if status == "finished" and state.recipe.start.init:
        result["improved"] = best_step != 0
    for name in ("loss", "val_loss", *filter(is_extra, last)):
        result.setdefault(name, last[name][name] if name in last else None)
    if sheet := state.recipe.validation.sheet:
        result["answers"] = answering.answers_in(lines, sheet)
    if isinstance(state.recipe.start, Transfer):
        result["transfer"] = to_builtins(state.recipe.start)
        # Its first weights may have been better, and yet not be the ones delivered.
        if "improved" in result and result["val_loss"] and result.get(f"{INITIAL}val_loss"):
            result["improved"] &= result["val_loss"] <= result[f"{INITIAL}val_loss"]
    return result | {"model": str(run.model) if status == "finished" else None}
