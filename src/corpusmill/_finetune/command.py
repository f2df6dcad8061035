"""One call of `finetune`: train on from where the run stands, keep the best model, and score it."""

from typing import Any

import torch

from corpusmill._base.console import Console, printable
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path
from corpusmill._device.devices import (
    choose_eager_device,
    reusing_memory,
)
from corpusmill._finetune.embedding import EmbedJob
from corpusmill._finetune.job import TuningJob
from corpusmill._finetune.labelling import LabellingJob
from corpusmill._finetune.settings import FinetuneOptions
from corpusmill._run.card_files import refresh_card
from corpusmill._run.commands import Invocation
from corpusmill._run.folder import Run, RunState
from corpusmill._run.model_folders import is_weights, is_whole
from corpusmill._run.pretrained import open_run
from corpusmill._run.results import keep_result
from corpusmill._run.saved_model import has_finished_model
from corpusmill._tasks.judging import Known, require_baselines
from corpusmill._tasks.scorecard import text_of
from corpusmill._train.call import open_call
from corpusmill._train.fit import fit


def finetune(
    model: str, file: str, options: FinetuneOptions, console: Console, began: float
) -> tuple[dict[str, Any], str]:
    """Return what `--json` prints, and the same for people. The time limit counts from `began`."""
    device = choose_eager_device(options.call.device, "finetune")
    invocation = Invocation("finetune", {"model": model, "file": file}, options)
    require_baselines()
    with open_call(options.call, console, began, is_alone=True, invocation=invocation) as call:
        run, state = call.run, call.state
        kept = state.recipe if state.has_saved else None
        name = kept.objective.name if kept else options.examples.task
        options.check_for(name)
        job = (EmbedJob if name == "embed" else LabellingJob)(call, model, file, options)
        if has_finished_model(run, state):
            console.say(f"{run} is finished, so its model is only scored.")
            step = state.steps
        else:
            if state.finished and not any(run.checkpoints.glob("step-*")):
                _refuse_to_replace_edits(run, state)
                console.say(f"The model in {run} is damaged, so it is trained again.")
                state.has_saved, state.finished = False, None
            with reusing_memory(call.settings.device):
                step = fit(call, job)
        result = {"run": str(run.path), "task": job.task.name, "step": step}
        result |= {"steps": state.steps, "epochs": job.task.epochs}
        if step < state.steps:
            scores = ("mrr", "recall_at_1") if name == "embed" else ("accuracy", "f1")
            missing = dict.fromkeys(("model", *scores, "floor", "baseline"))
            return result | {"status": "stopped"} | missing, ""
        facts, text = _score(job, device)
        return result | {"status": "finished", "model": str(run.model)} | facts, text


def _score(job: TuningJob, device: torch.device) -> tuple[dict[str, Any], str]:
    """Score the folder that was saved, which is what users will load."""
    run, has_test = job.call.run, job.cleaned.files.test is not None
    if Known.of(run) is None:
        job.known.save(run)
    source = open_run(str(run.path))
    card, step = job.score(source, device)
    if not has_test:
        card.notes.append("`corpusmill eval --test FILE` gives unbiased scores.")
    keep_result(run, card.as_result(step, source.state.steps), card.key)
    refresh_card(run, source.state, job.call.console)
    facts, last_words = job.outcome(card, step)
    facts["scored_on"] = "test" if has_test else "validation"
    facts["left_out"] = len(job.cleaned.left_out)
    return card.as_json() | facts, f"{text_of([card])}\n{printable(last_words)}"


def _refuse_to_replace_edits(run: Run, state: RunState) -> None:
    """Where the weights are whole, a file that does not parse is most likely a user's slip."""
    assert state.finished
    names = state.finished.files
    broken = [n for n in names if (run.model / n).is_file() and not is_whole(run.model, [n])]
    if broken and is_whole(run.model, filter(is_weights, names)):
        raise CorpusmillError(
            f"{display_path(run.model / broken[0])} is not valid JSON. Mend it; or to train the "
            "model again, delete it and run the same command."
        )
