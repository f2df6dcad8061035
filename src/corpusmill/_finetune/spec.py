"""Deciding what `finetune` trains: from its files and options to a recipe, rows and steps."""

from contextlib import suppress
from dataclasses import dataclass

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, DamagedError
from corpusmill._base.ownership import find_run
from corpusmill._base.redaction import redacted_url
from corpusmill._base.units import plural
from corpusmill._finetune import defaults
from corpusmill._finetune.loader import EpochLoader
from corpusmill._finetune.settings import FinetuneOptions
from corpusmill._model.configs import config_from_dict
from corpusmill._model.families import family_of
from corpusmill._run.changes import changes, free_folder, refuse_changes
from corpusmill._run.folder import Run, RunState
from corpusmill._run.pretrained import open_pretrained
from corpusmill._run.recipe import Recipe, Task, absolute_if_local
from corpusmill._run.saved_tokenizer import takes_type_ids
from corpusmill._shape.chat_templates import templates_in
from corpusmill._tasks import conll, labels
from corpusmill._tasks.examples import (
    Columns,
    Example,
    LabelledFile,
    count_labels,
    hold_out,
    text_key,
)
from corpusmill._tasks.files import (
    Cleaned,
    TaskFiles,
    clean,
    clean_as_before,
    tested_on_training_error,
)
from corpusmill._tasks.judging import Known
from corpusmill._tasks.rows import Collator, refuse_unknown_text, task_tokenizer
from corpusmill._tasks.rules import TASKS, TaskRules
from corpusmill._tasks.scorecard import try_command
from corpusmill._tasks.tables import AnswersError
from corpusmill._tokenize.tokenizer import Tokenizer, load_stored

_ALLOWED = {"classify": ["classify", "multilabel"], "multiclass": ["classify"]}
_WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class TaskSpec:
    """What is trained, with the examples that it is trained and measured on."""

    recipe: Recipe
    tokenizer: Tokenizer
    rules: TaskRules
    cleaned: Cleaned
    train: list[Example]
    validation: list[Example]
    loader: EpochLoader
    too_long: int  # So many of the examples were truncated or split.

    @property
    def task(self) -> Task:
        return self.rules.task

    @property
    def known(self) -> Known:
        return Known(self.train, self.validation, is_held_out=not self.files.validation)

    @property
    def files(self) -> TaskFiles:
        return self.cleaned.files


def resolve_spec(
    model: str, file: str, run: Run, state: RunState, options: FinetuneOptions, console: Console
) -> TaskSpec:
    """Keep the run's recipe if anything has been saved under it, and otherwise make a new one."""
    kept, tuning = kept_recipe(model, run, state, options, console), options.tuning
    try:
        kind, files = _read_files(file, _task_of(kept) if kept else None, options, console)
    except AnswersError as error:
        raise _pretrain_instead(error, model, file, run) from None
    cleaned = cleaned_files(files, kind.spellings(files), run, state, kept)
    files = cleaned.files
    if options.examples.validation and files.validation:
        name = redacted_url(options.examples.validation)
        others = LabelledFile(name, files.validation, files.data.columns)
        kind.check(others, files.labels, files.data.name, console)
    if files.test:
        kind.check(files.test, files.labels, files.data.name, console)
    is_pair = len(files.data.columns.text_keys) == 2

    if kept:
        task, fraction, seed = _task_of(kept), kept.validation.fraction, kept.seed
        tokenizer = stored_tokenizer(run, state) or task_tokenizer(
            open_pretrained(model).tokenizer, kind.takes_words, is_pair
        )
    else:
        source = open_pretrained(model)
        task = defaults.new_task(source, kind, files, tuning)
        fraction, seed = defaults.validation_fraction(files, tuning), tuning.seed
        tokenizer = task_tokenizer(source.tokenizer, kind.takes_words, is_pair)
    rules = kind(task)

    train, held_out = hold_out(files.data.examples, fraction, kind.holds_out_by_label, seed)
    validation = files.validation or held_out
    encoder = rules.encoder(tokenizer)
    rows = encoder.encode(train)
    require_something_to_score(len(rows), train, validation, files)
    if not kept:
        refuse_unknown_text(encoder.unknown_share(train), model, files.data.name)
    recipe = kept or defaults.new_recipe(
        source, tokenizer, files, cleaned.fingerprint, rows, rules, tuning
    )
    has_type_ids = takes_type_ids(config_from_dict(recipe.model.config), task)
    collate = Collator.of(task, tokenizer.info.pad, has_type_ids)
    loader = EpochLoader(rows, collate, recipe.data.batch_size, seed)
    rules = kind(_task_of(recipe))
    return TaskSpec(recipe, tokenizer, rules, cleaned, train, validation, loader, encoder.too_long)


def kept_recipe(
    model: str, run: Run, state: RunState, options: FinetuneOptions, console: Console
) -> Recipe | None:
    """Return the recipe that a run goes on with, unless the call contradicts it."""
    kept = state.recipe if state.has_saved else None
    is_language_model = state.recipe and not isinstance(state.recipe.objective, Task)
    if state.source_options is not None or is_language_model:
        raise CorpusmillError(f"{run} is the run of a language model. Name another --out.")
    if kept:
        _refuse_changes(kept, model, run, options)
        _refuse_newer_model(kept, model, run, state, options, console)
    return kept


def require_something_to_score(
    rows: int, train: list[Example], validation: list[Example], files: TaskFiles
) -> None:
    if not rows or not (validation or files.test):
        raise CorpusmillError(
            f"Of the {plural(len(train), 'example')} in {files.data.name}, none is held out, so "
            "nothing would tell whether the model is any good. Add examples, or give --test FILE."
        )


def _read_files(
    file: str, kept: Task | None, options: FinetuneOptions, console: Console
) -> tuple[type[TaskRules], TaskFiles]:
    """Read all the files by the same columns, which for a run that goes on are those `kept`."""
    settings = options.examples
    columns = Columns(settings.text_key, settings.label_key or "")
    if kept:
        columns = Columns(columns.text_keys or kept.text_keys, columns.label_key or kept.label_key)
    name = kept.name if kept else settings.task
    if name is None and conll.holds_tagged_words(file, options.read):
        name = "tag"
    kind = TASKS.get(name or "", TASKS["classify"])
    data = kind.read(file, columns, options.read, console)
    if not kept and name != "tag":
        kind = TASKS[labels.task_of(data, settings.task)]
    data = kind.parse(data, set(kept.labels if kept else ()))
    known = set(count_labels(data.examples))
    validation, test = (
        kind.parse(kind.read(name, data.columns, options.read, console), known) if name else None
        for name in (settings.validation, settings.test)
    )
    for found in filter(None, (data, validation, test)):
        found.tell_of_incomplete(console)
    return kind, TaskFiles(data, validation.examples if validation else [], test)


def _pretrain_instead(error: AnswersError, model: str, file: str, run: Run) -> CorpusmillError:
    source = open_pretrained(model)
    lead = "To teach a model those answers:"
    if family_of(source.config).is_masked:
        lead, model = f"{model} cannot write. To teach one that can:", _WRITER
    has_template = model == _WRITER or templates_in(source.tokenizer.config)
    chat = ["--chat"] if has_template else ["--chat-template", "plain"]
    words = ("pretrain", file, "--init", model, *error.flags, *chat, "--out", str(run))
    search = "To find them by search, give --task embed."
    return CorpusmillError(f"{error.message} {search} {try_command(lead, *words)}")


def cleaned_files(
    files: TaskFiles, spellings: dict[str, str], run: Run, state: RunState, kept: Recipe | None
) -> Cleaned:
    if not kept:
        return clean(files, spellings)
    cleaned = clean_as_before(files, spellings, run, kept.data.corpora[0].fingerprint)
    if cleaned is None:
        is_workbook = files.data.name.lower().endswith((".xlsx", ".xlsm"))
        release = ", or an earlier release read its hidden or formatted cells" * is_workbook
        raise CorpusmillError(
            f"The run {run} began on other examples: {files.data.name}, its columns or "
            f"--validation have changed{release}. To train on these:",
            add_flags=["--out", free_folder(run.path)],
        )
    if state.finished and files.test:
        tests = set(map(text_key, files.test.examples))
        if tests.issuperset(map(text_key, files.data.examples)):
            raise tested_on_training_error(files)
    return cleaned


def stored_tokenizer(run: Run, state: RunState) -> Tokenizer | None:
    """With the run's own copy, resuming needs neither the first model nor a network."""
    assert state.corpus
    try:
        return load_stored(run.tokenizer, state.corpus.tokenizer)
    except DamagedError:
        return None


def _task_of(recipe: Recipe) -> Task:
    assert isinstance(recipe.objective, Task)
    return recipe.objective


def _refuse_changes(recipe: Recipe, model: str, run: Run, options: FinetuneOptions) -> None:
    def is_same_model(name: str) -> bool:
        return name == recipe.model.name or absolute_if_local(name) == recipe.start.init

    def is_same_task(name: str) -> bool:
        return recipe.objective.name in _ALLOWED.get(name, [name])

    kept = recipe.options() | {"the model": recipe.model.name}
    given = {"the model": model, "task": options.examples.task} | options.given_in(options.tuning)
    refuse_changes(run, changes(kept, given, {"the model": is_same_model, "task": is_same_task}))


def _refuse_newer_model(
    recipe: Recipe,
    model: str,
    run: Run,
    state: RunState,
    options: FinetuneOptions,
    console: Console,
) -> None:
    """A finished run would do nothing with the newer weights. With --test it has work to do."""
    folder, has_changed = find_run(model), False
    with suppress(CorpusmillError):  # The first model is no longer needed, and may be gone.
        if folder and any(folder.path.glob("checkpoints/step-*")):
            has_changed = open_pretrained(model).version != recipe.model.digest
    if has_changed and state.finished and not options.examples.test:
        raise CorpusmillError(
            f"{model} has trained on since {run} was made from it. To fine-tune the newer weights:",
            add_flags=["--out", free_folder(run.path)],
        )
    if has_changed:
        console.say(f"{model} has trained on, and {run} stays on the weights that it began from.")
