"""Deciding what `finetune` trains: from its files and options to a recipe, rows and steps."""

from contextlib import suppress
from dataclasses import dataclass

import msgspec

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, DamagedError
from corpusmill._base.hashing import digest
from corpusmill._base.run_folders import find_run
from corpusmill._base.units import plural
from corpusmill._finetune import defaults
from corpusmill._finetune.examples import Example, hold_out
from corpusmill._finetune.files import TaskFiles, read_files
from corpusmill._finetune.rows import Collator, EpochLoader, RowEncoder, task_tokenizer
from corpusmill._finetune.settings import FinetuneOptions
from corpusmill._model.configs import config_from_dict
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.strategies import Strategy
from corpusmill._shape import word_columns
from corpusmill._tokenize.tokenizer import Tokenizer, load_stored
from corpusmill._train.pretrained import open_pretrained
from corpusmill._train.recipe import Recipe, Task, absolute_if_local, changed_option_error
from corpusmill._train.run import Run, RunState
from corpusmill._train.saved_tokenizer import takes_type_ids
from corpusmill._train.spec import TrainerSpec


@dataclass
class TaskSpec(TrainerSpec):
    """What is trained, with the examples that it is trained and measured on."""

    tokenizer: Tokenizer
    task: Task
    files: TaskFiles
    train: list[Example]
    validation: list[Example]
    encoder: RowEncoder
    loader: EpochLoader

    @property
    def is_tagging(self) -> bool:
        return self.recipe.objective == "tag"


def resolve_spec(
    model: str, file: str, run: Run, state: RunState, options: FinetuneOptions, console: Console
) -> TaskSpec:
    """Keep the run's recipe if anything has been saved under it, and otherwise make a new one."""
    kept, tuning = state.recipe if state.has_saved else None, options.tuning
    if state.sources is not None or (state.recipe and not state.recipe.task):
        raise CorpusmillError(f"{run} is the run of a language model. Name another --out.")
    if kept:
        _refuse_changes(kept, model, run, options, console)
    name = options.examples.task or (kept and kept.objective)
    is_tagging = name == "tag" if name else bool(word_columns.SUFFIX.search(file))
    files = read_files(file, is_tagging, kept.task if kept else None, options, console)
    fingerprint = digest(files.data.examples, files.validation)
    is_pair = len(files.data.columns.text_keys) == 2

    if kept:
        assert kept.task
        if fingerprint != kept.fingerprint:
            raise CorpusmillError(
                f"The run {run} began on other examples: {file}, its columns or --validation "
                "have changed. To train on these, name another --out."
            )
        tokenizer = _stored_tokenizer(run, state) or task_tokenizer(
            open_pretrained(model).tokenizer, is_tagging, is_pair
        )
        max_length, fraction, seed = kept.task.max_length, kept.validation_fraction, kept.seed
    else:
        source = open_pretrained(model)
        tokenizer = task_tokenizer(source.tokenizer, is_tagging, is_pair)
        max_length = defaults.max_length(source, tuning)
        fraction, seed = defaults.validation_fraction(files, tuning), tuning.seed

    train, held_out = hold_out(files.data.examples, fraction, not is_tagging, seed)
    validation = files.validation or held_out
    encoder = RowEncoder(tokenizer, files.labels, is_tagging, max_length)
    rows = encoder.encode(train)
    if not rows or not (validation or files.test):
        raise CorpusmillError(
            f"Of the {plural(len(train), 'example')} in {file}, none is held out, so nothing "
            "would tell whether the model is any good. Add examples, or give --test FILE."
        )
    recipe = kept or defaults.new_recipe(
        source, tokenizer, files, fingerprint, rows, is_tagging, tuning
    )
    assert recipe.task
    has_type_ids = takes_type_ids(config_from_dict(recipe.config), recipe.task)
    collate = Collator(tokenizer.info.pad, is_tagging, has_type_ids)
    loader = EpochLoader(rows, collate, recipe.batch_size, seed)
    steps = recipe.task.epochs * loader.steps_per_epoch
    return TaskSpec(
        recipe,
        steps,
        Strategy(Ranks()),
        tokenizer,
        recipe.task,
        files,
        train,
        validation,
        encoder,
        loader,
    )


def _stored_tokenizer(run: Run, state: RunState) -> Tokenizer | None:
    """With the run's own copy, resuming needs neither the first model nor a network."""
    assert state.corpus
    try:
        return load_stored(run.tokenizer, state.corpus.tokenizer)
    except DamagedError:
        return None


def _refuse_changes(
    recipe: Recipe, model: str, run: Run, options: FinetuneOptions, console: Console
) -> None:
    assert recipe.task
    if model != recipe.model and absolute_if_local(model) != recipe.init:
        raise CorpusmillError(
            f"The run {run} began from {recipe.model}, and this call names {model}. "
            "Give the same to go on, or name another --out for a new run."
        )
    kept = msgspec.structs.asdict(recipe) | {
        "task": recipe.objective,
        "epochs": recipe.task.epochs,
        "seq_len": recipe.task.max_length,
    }
    for name, given in (options.given_in(options.tuning) | {"task": options.examples.task}).items():
        if given is not None and given != kept[name]:
            raise changed_option_error(run, name, kept[name], given)
    with suppress(CorpusmillError):  # The first model is no longer needed, and may be gone.
        if find_run(model) and open_pretrained(model).version != recipe.model_digest:
            console.warn(
                f"{model} has changed since {run} began from it, and {run} stays as it was. "
                "To fine-tune the newer weights, name another --out."
            )
