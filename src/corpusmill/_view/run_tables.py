"""The tables of a run's page and of a comparison: how it began, its settings and its scores."""

from typing import Any

from corpusmill._base.files import display_path
from corpusmill._base.settings import as_words, non_defaults
from corpusmill._model.sizes import SIZES
from corpusmill._run.folder import Run, RunState
from corpusmill._run.recipe import Recipe, Task
from corpusmill._run.results import Result, caveats_of, results_up_to, told_apart
from corpusmill._store.manifest import describe_sample
from corpusmill._view.figures import settings_table

Table = list[tuple[str, str]]

# Architectures have these names for their depth and their width.
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
# These say nothing of a run of `finetune`, whose recipe has them only for the sake of its form.
_NOT_OF_A_TASK = ("recipe", "packing", "init")


def origin(state: RunState) -> Table:
    """Say what the run began from and what it learns, in the words of its card."""
    recipe, corpus = state.recipe, state.corpus
    if not recipe or not corpus:
        return []
    facts = recipe.start.facts(str) | recipe.objective.facts(str)
    if not isinstance(recipe.objective, Task):
        given = {name: display_path(str(v)) for name, v in recipe.start.options().items()}
        if "branch" in given:  # The others are its parent's.
            given = {"branch": given["branch"]}
        facts["Started from"] += f" ({' '.join(as_words(given)) or 'from scratch'})"
        facts["Sample"] = "; ".join(describe_sample(x.share, x.unsampled) for x in corpus.samples)
        facts["Curation"] = "; ".join(each.describe() for each in corpus.curation) or "none"
    return [(name, fact) for name, fact in facts.items() if fact]


def commands(state: RunState) -> Table:
    lines = state.commands.lines if state.commands else []
    return [("Then" if number else "Command", line) for number, line in enumerate(lines)]


def settings(state: RunState) -> Table:
    """List the recipe as options, without the settings of documents that are defaults."""
    recipe, corpus = state.recipe, state.corpus
    if not recipe or not corpus:
        return settings_table((state.source_options or {}) | {"revision": None})
    per_document, is_task = recipe.data.per_document, isinstance(recipe.objective, Task)
    hidden = set(per_document.__struct_fields__) - set(non_defaults(per_document))
    hidden.update(_NOT_OF_A_TASK if is_task else ())
    shown = {name: value for name, value in recipe.options().items() if name not in hidden}
    shown |= {"optimizer": recipe.optimizer.name, "schedule": recipe.schedule.name}
    shown["size"] = _size_of(recipe)
    shown["validation_fraction"] = recipe.validation.fraction  # It may be less than was asked.
    if shown["branch"]:
        shown["branch"] = recipe.start.source
    entries = zip(corpus.paths, recipe.data.corpora, strict=True)
    paths = (display_path(path) + (f":{e.weight:g}" if e.weight else "") for path, e in entries)
    data, tokenizer = "examples" if is_task else "corpus", corpus.tokenizer
    first = {
        data: ", ".join(paths),
        f"{data} version": " ".join(entry.fingerprint[:8] for entry in recipe.data.corpora),
        "tokenizer": f"{tokenizer.kind} of {tokenizer.vocab_size:,} ({tokenizer.identity[:8]})",
        "parameters": state.parameters,
        "steps": state.steps,
        "precision": state.execution and state.execution.precision,
    }
    return settings_table(first | shown)


def _size_of(recipe: Recipe) -> str | None:
    """Go by the configuration, since the recipe only names the size whose defaults it took."""
    config = recipe.model.config
    layers, width = (next(filter(None, map(config.get, keys)), 0) for keys in (_LAYERS, _WIDTH))
    if not layers or not width:
        return None
    size = SIZES.get(recipe.model.size)
    name = f"{size.name}: " if size and (size.layers, size.width) == (layers, width) else ""
    return f"{name}{layers} × {width} (layers × width)"


def name_of(result: Result) -> str:
    return f"{display_path(result.path or result.data)}, {result.amount}"


def step_of(result: Result, state: RunState) -> str:
    """A run that has been extended had other weights at the same step."""
    return f"{result.step:,}" + f" of {result.steps:,}" * (result.steps != state.steps)


def scores(run: Run, state: RunState) -> tuple[list[Any], Table]:
    """Return what `eval` and `finetune` have measured, and what a reader of that must know."""
    results = results_up_to(run, state.steps)
    names = told_apart(list(map(name_of, results)))
    rows = [
        (name, score.metric, score.with_error(), score.baseline(), step_of(result, state))
        for name, result in zip(names, results, strict=True)
        for score in result.scores
    ]
    return rows, caveats_of(names, results)
