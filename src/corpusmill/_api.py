"""The public functions.

Each parses its options, once, and hands them to its stage. A stage is imported only when it is
called, so that `import corpusmill` stays quick. This is also where the core is given the parts
that it must not know, such as Ray.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Unpack

from corpusmill._base.console import Console, printable
from corpusmill._base.errors import CorpusmillError, require
from corpusmill._base.executor import Executor, LocalExecutor
from corpusmill._base.ownership import find_run
from corpusmill._base.settings import flag, parse, show_options
from corpusmill._curate.settings import CurateOptions
from corpusmill._evaluate.settings import EvalOptions
from corpusmill._export.settings import ExportOptions, PublishOptions
from corpusmill._finetune.settings import FinetuneOptions
from corpusmill._generate.settings import ChatOptions, SampleOptions
from corpusmill._inspect.settings import ShowOptions
from corpusmill._integrations.modelzoo.settings import CerebrasOptions
from corpusmill._parallel.launch import launch
from corpusmill._prepare.settings import JobSettings, PrepareOptions
from corpusmill._pretrain.settings import PretrainOptions
from corpusmill._search.settings import SearchOptions
from corpusmill._train.settings import FAMILY_NAMES, CallSettings, DoctorOptions, TrainOptions
from corpusmill._view.settings import ViewOptions
from corpusmill._vocabulary.settings import TokenizerOptions

if TYPE_CHECKING:
    import corpusmill._keywords as _keywords
    from corpusmill._corpus import Corpus, Mixture, Rows
    from corpusmill._store.documents import Documents
    from corpusmill._view.viewer import Viewer

StrPath = str | os.PathLike[str]
Callback = Callable[[dict[str, Any]], object]


@show_options(PrepareOptions)
def prepare(
    inputs: StrPath | Iterable[Any],
    tokenizer: StrPath | Any,
    out: StrPath | None = None,
    *,
    quiet: bool = False,
    **options: Unpack[_keywords.PrepareKeywords],
) -> Corpus:
    """Tokenize files, folders, patterns or URLs into a corpus, doing only what is not done yet.

    `inputs` may also be the records themselves: any iterable of dicts, or a `datasets.Dataset`.
    `tokenizer` may also be an object of `transformers` or `tokenizers`.
    The options are those of `corpusmill prepare`, with underscores: `text_key="body"`.
    """
    from corpusmill._prepare.head_start import head_start

    parsed = parse(PrepareOptions, {**options, "tokenizer": _stored(tokenizer), "out": out})
    executor = executor_for(parsed.job, console := Console(quiet))
    with head_start(inputs, parsed.job, executor):
        from corpusmill._corpus import Corpus
        from corpusmill._prepare import command
        from corpusmill._read.sources import inputs_of

        return Corpus(*command.prepare(inputs_of(inputs), parsed, executor, console))


@show_options(PrepareOptions)
def explain(
    inputs: StrPath | Iterable[Any],
    tokenizer: StrPath | Any,
    out: StrPath | None = None,
    *,
    quiet: bool = False,
    **options: Unpack[_keywords.PrepareKeywords],
) -> dict[str, Any]:
    """Say what `prepare` would reuse or redo with these arguments, and why. Nothing is written."""
    from corpusmill._prepare import command
    from corpusmill._read.sources import inputs_of

    parsed = parse(PrepareOptions, {**options, "tokenizer": _stored(tokenizer), "out": out})
    executor_for(
        parsed.job, console := Console(quiet)
    )  # This refuses a wrong --ray, as `prepare` would.
    return command.explain(inputs_of(inputs), parsed, console)


def open(path: StrPath, *, fingerprint: str | None = None) -> Corpus:
    """Open the current version of a corpus or a selection, or the one with this fingerprint."""
    from corpusmill._corpus import open_corpus
    from corpusmill._store.folder import CorpusFolder

    return open_corpus(CorpusFolder(path), fingerprint)


@show_options(CurateOptions)
def curate(
    corpus: StrPath | Corpus,
    out: StrPath | None = None,
    *,
    quiet: bool = False,
    **options: Unpack[_keywords.CurateKeywords],
) -> dict[str, Any]:
    """Report on a corpus, or select some of its documents. Returns what `--json` prints.

    The options are those of `corpusmill curate`: `near_duplicates=True`. `where` may also be a
    function, which is given a document with `text`, `ids`, `fields`, `index`, `file` and `line`,
    and returns whether to keep it.
    """
    conditions, functions = _split_where(options.get("where"))
    parsed = parse(CurateOptions, {**options, "where": conditions, "out": out})
    from corpusmill._curate import command

    executor = executor_for(parsed.job, console := Console(quiet))
    report = command.curate(_documents_of(corpus), parsed, functions, console, executor)
    if not quiet:
        print(printable(str(report)))
    return report.as_json()


@show_options(TrainOptions)
def train(
    corpus: StrPath | Corpus | Iterable[StrPath | Corpus] | Mapping[Any, float],
    model: StrPath | Any = None,
    out: StrPath | None = None,
    *,
    callback: Callback | None = None,
    quiet: bool = False,
    **options: Unpack[_keywords.TrainKeywords],
) -> dict[str, Any]:
    """Train a model on a corpus, or go on with the run in `out`. Returns what `--json` prints.

    Several corpora are mixed: `{"web": 0.7, "books": 0.3}`, or a list to mix them by size.
    `model` may also be a `transformers` configuration, or a registered model class. `callback` is
    given each step's metrics, and stops the run by returning False.
    The options are those of `corpusmill train`, with underscores: `seq_len=512`.
    """
    began = time.monotonic()
    parsed = parse(TrainOptions, {**options, "model": _stored_config(model), "out": out})
    with _starting(parsed, corpus):
        check_training("Training", parsed.call)
        from corpusmill._train import command

        return command.train(corpus, parsed, Console(quiet), began, _checked(callback))


def mix(weights: Mapping[Rows, float]) -> Mixture:
    """Put several corpora's rows in one training order, each with its share of the tokens."""
    from corpusmill._corpus import Mixture

    return Mixture(weights)


@show_options(ShowOptions)
def show(
    corpus: StrPath | Corpus, *, quiet: bool = False, **options: Unpack[_keywords.ShowKeywords]
) -> dict[str, Any]:
    """Print a corpus's counts and some of its rows. Returns what `--json` prints.

    The options are those of `corpusmill show`, with underscores: `seq_len=512`.
    """
    parsed = parse(ShowOptions, options)
    from corpusmill._inspect.show import show

    return show(_documents_of(corpus), parsed, quiet)


@show_options(ViewOptions)
def view(
    target: StrPath | Corpus | Sequence[StrPath],
    *,
    quiet: bool = False,
    **options: Unpack[_keywords.ViewKeywords],
) -> Viewer:
    """Open a page on a corpus, a run or HDF5 files: inline in a notebook, else in the browser.

    A list of runs is compared. The page is served in the background until `close()`.
    The options are those of `corpusmill view`.
    """
    parsed = parse(ViewOptions, options)
    from corpusmill._view.viewer import Viewer

    targets = target if isinstance(target, list | tuple) else [target]
    return Viewer(targets, parsed, Console(quiet))


@show_options(ExportOptions)
def export(
    corpus: StrPath | Corpus,
    format: str,
    out: StrPath,
    *,
    quiet: bool = False,
    **options: Unpack[_keywords.ExportKeywords],
) -> dict[str, Any]:
    """Write a corpus for another trainer, or with the format "hf" or "gguf" a run's model.

    The options are those of `corpusmill export`.
    """
    parsed = parse(ExportOptions, {**options, "format": format, "out": out})
    if "quantize" in parsed.given and parsed.export.format != "gguf":
        raise CorpusmillError("--quantize is for --format gguf. Leave it out, or give that format.")
    if parsed.export.format in ("hf", "gguf"):
        return _export_model(corpus, parsed, Console(quiet))
    if isinstance(corpus, str | os.PathLike) and find_run(os.fspath(corpus)):
        raise CorpusmillError(
            f"{corpus} is a run, and --format {format} is for a corpus. "
            "For its model, give hf or gguf."
        )
    from corpusmill._export import command

    return command.export(_documents_of(corpus), parsed, Console(quiet))


@show_options(CerebrasOptions)
def cerebras(
    config: StrPath, *, quiet: bool = False, **options: Unpack[_keywords.CerebrasKeywords]
) -> dict[str, Any]:
    """Run a ModelZoo preprocessing configuration. Its paths start at the working directory."""
    parsed = parse(CerebrasOptions, {**options, "config": config})
    from corpusmill._integrations.modelzoo import command

    console = Console(quiet)
    return command.cerebras(parsed, console, executor_for(parsed.job, console))


@show_options(SampleOptions)
def sample(
    run: StrPath,
    prompt: str = "",
    *,
    quiet: bool = False,
    **options: Unpack[_keywords.SampleKeywords],
) -> dict[str, Any]:
    """Continue a prompt, fill in its masks, or write a template's field. The answer is `text`.

    `run` is any model: a run, a checkpoint, a Hugging Face folder or a Hub name.
    """
    field: Any = options.get("field")
    if isinstance(field, Mapping):
        field = [f"{name}={text}" for name, text in field.items()]
    parsed = parse(SampleOptions, {**options, "field": field})
    require_training("Sampling")
    from corpusmill._generate import command

    return command.sample(_name_of(run, "MODEL"), prompt, parsed, Console(quiet))


@show_options(ChatOptions)
def chat(
    model: StrPath,
    lines: Iterable[str] | None = None,
    *,
    quiet: bool = False,
    **options: Unpack[_keywords.ChatKeywords],
) -> dict[str, Any]:
    """Answer each of the lines, or without any, those that are typed. Returns the `messages`."""
    parsed = parse(ChatOptions, options)
    require_training("Chatting")
    from corpusmill._generate import command

    lines = [lines] if isinstance(lines, str) else lines
    return command.chat(_name_of(model, "MODEL"), lines, parsed.writing, Console(quiet), quiet)


@show_options(EvalOptions)
def eval(
    models: StrPath | Iterable[StrPath],
    *,
    quiet: bool = False,
    **options: Unpack[_keywords.EvalKeywords],
) -> dict[str, Any]:
    """Score models on their job, on text or on minimal pairs. Returns what `--json` prints.

    A model is a run, a checkpoint, a Hugging Face folder or a Hub name. The options are those of
    `corpusmill eval`: `text=["news.txt"]`.
    """
    parsed = parse(EvalOptions, options)
    listed = models if isinstance(models, Iterable) and not isinstance(models, str) else [models]
    names = [_name_of(model, "MODEL") for model in listed]
    require_training("Evaluating")
    from corpusmill._evaluate import command, report

    reports = command.evaluate(names, parsed, Console(quiet))
    if not quiet:
        print(report.table(reports))
    return report.as_json(reports)


@show_options(FinetuneOptions)
def finetune(
    model: StrPath,
    file: StrPath,
    task: str | None = None,
    out: StrPath | None = None,
    *,
    quiet: bool = False,
    **options: Unpack[_keywords.FinetuneKeywords],
) -> dict[str, Any]:
    """Teach a model labels, tags, numbers or search, and print its scores. Returns its `--json`.

    By default the file tells the `task`. The options are those of `corpusmill finetune`.
    """
    began = time.monotonic()
    parsed = parse(FinetuneOptions, {**options, "task": task, "out": out})
    model, file = _name_of(model, "MODEL"), _name_of(file, "FILE")
    with _starting(parsed, model):
        check_training("Fine-tuning", parsed.call)
        from corpusmill._finetune import command

        result, text = command.finetune(model, file, parsed, Console(quiet), began)
    if text and not quiet:
        print(text)
    return result


@show_options(SearchOptions)
def search(
    model: StrPath,
    file: StrPath,
    query: str,
    *,
    quiet: bool = False,
    **options: Unpack[_keywords.SearchKeywords],
) -> dict[str, Any]:
    """Print the records of `file` that are nearest to the query. Returns what `--json` prints.

    `file` is anything that `prepare` reads, or a corpus. Each record is embedded only once.
    """
    parsed = parse(SearchOptions, options)
    model, file = _name_of(model, "MODEL"), _name_of(file, "FILE")
    if not isinstance(query, str):
        raise CorpusmillError(f"The query is a text, not {query!r:.60}. Give one at a time.")
    require_training("Searching")
    from corpusmill._search import command

    result, text = command.search(model, file, query, parsed, Console(quiet))
    if not quiet:
        print(text)
    return result


@show_options(DoctorOptions)
def doctor(*, quiet: bool = False, **options: Unpack[_keywords.DoctorKeywords]) -> dict[str, Any]:
    """Print which kernels are right on this machine, and how fast. Returns what `--json` prints.

    The options are those of `corpusmill doctor`: `model="longformer"`.
    """
    parsed = parse(DoctorOptions, options)
    require_training("Trying the kernels")
    from corpusmill._train import doctor

    result, text = doctor.doctor(
        parsed.doctor, Console(quiet), sys.modules["corpusmill"].__version__
    )
    if not quiet:
        print(printable(text))
    return result


@show_options(TokenizerOptions)
def train_tokenizer(
    inputs: StrPath | Iterable[Any],
    out: StrPath,
    *,
    quiet: bool = False,
    **options: Unpack[_keywords.TokenizerKeywords],
) -> dict[str, Any]:
    """Train a tokenizer on a sample of the inputs, with the options of `corpusmill tokenizer`."""
    parsed = parse(TokenizerOptions, {**options, "out": out})
    from corpusmill._read.sources import inputs_of
    from corpusmill._vocabulary import command

    return command.train_tokenizer(inputs_of(inputs), parsed, Console(quiet))


@show_options(PretrainOptions)
def pretrain(
    inputs: StrPath | Iterable[Any],
    model: StrPath | Any = None,
    out: StrPath | None = None,
    *,
    callback: Callback | None = None,
    quiet: bool = False,
    **options: Unpack[_keywords.PretrainKeywords],
) -> dict[str, Any]:
    """Go from text to a model: `train_tokenizer`, `prepare`, `curate`, `train` and `eval`."""
    began = time.monotonic()
    tokenizer = _stored(options.get("tokenizer"))
    conditions, functions = _split_where(options.get("where"))
    named = {
        "tokenizer": tokenizer,
        "where": conditions,
        "model": _stored_config(model),
        "out": out,
    }
    parsed = parse(PretrainOptions, {**options, **named})
    with _starting(parsed, inputs):
        check_training("Training", parsed.call)
        from corpusmill._pretrain import command
        from corpusmill._pretrain.corpus_builder import Helpers
        from corpusmill._read.sources import inputs_of

        console = Console(quiet)
        helpers = Helpers(executor_for(parsed.job, console), functions, _checked(callback))
        return command.pretrain(inputs_of(inputs), parsed, console, began, helpers)


@show_options(PublishOptions)
def publish(
    run: StrPath, repo: str, *, quiet: bool = False, **options: Unpack[_keywords.PublishKeywords]
) -> dict[str, Any]:
    """Upload a run's model, its tokenizer and a model card to the Hugging Face Hub."""
    parsed = parse(PublishOptions, options)
    require_training("Publishing")
    from corpusmill._export import publishing

    return publishing.publish(_name_of(run, "RUN"), repo, parsed.publish, Console(quiet))


def executor_for(job: JobSettings, console: Console) -> Executor:
    """Choose where chunks are made and measured: on this machine, or on a Ray cluster."""
    if not job.ray:
        return LocalExecutor()
    from corpusmill._integrations.ray.executor import RayExecutor

    return RayExecutor(job.ray, job.workers, console)


def require_training(purpose: str) -> None:
    require("torch", "train", purpose, least=(2, 9))
    # Under transformers 4, packed documents would see each other. No earlier 5 has been tested.
    require("transformers", "train", purpose, least=(5, 15))


def check_training(purpose: str, call: CallSettings) -> None:
    """Refuse what this environment cannot do, before any work."""
    require_training(purpose)
    from corpusmill._train.dashboards import check_dashboards

    check_dashboards(call)


def _starting(
    options: TrainOptions | PretrainOptions | FinetuneOptions, inputs: object
) -> AbstractContextManager[None]:
    """Let the run's folder exist from now on, so that it can be viewed while torch is imported."""
    from corpusmill._run.folder import Run
    from corpusmill._run.status import starting

    if options.call.dry_run or ((process := launch()) and process.rank):
        return nullcontext()
    given = dict(options.written)
    names = [given.get(key) for key in ("init", "transfer", "tokenizer")]
    if given.get("model") not in FAMILY_NAMES:
        names.append(given.get("model"))
    names += inputs if isinstance(inputs, list | tuple | dict) else [inputs]
    return starting(Run(options.call.out), [x for x in names if isinstance(x, str | os.PathLike)])


def _export_model(
    run: StrPath | Corpus, options: ExportOptions, console: Console
) -> dict[str, Any]:
    if unused := options.given - {"format", "out", "quantize"}:
        raise CorpusmillError(
            f"{flag(min(unused))} is for a corpus, not for --format {options.export.format}. "
            "Leave it out."
        )
    require_training("Exporting a model")
    if options.export.format == "gguf":
        from corpusmill._export.gguf_files import export_gguf

        return export_gguf(
            _name_of(run, "RUN"), options.export.out, options.export.quantize, console
        )
    from corpusmill._export.hf import export_model

    return export_model(_name_of(run, "RUN"), options.export.out, console)


def _split_where(where: Any) -> tuple[Any, list[Any]]:
    """Part the conditions that are text from those that are functions."""
    items = where if isinstance(where, list | tuple) else [where]
    texts = [item for item in items if not callable(item) and item is not None]
    return texts or None, list(filter(callable, items))


def _stored(tokenizer: Any) -> Any:
    """Turn a tokenizer object into a folder. Anything else is left for the options to check."""
    if not hasattr(tokenizer, "encode") or isinstance(tokenizer, str):
        return tokenizer
    from corpusmill._tokenize.converting import store_object

    return store_object(tokenizer)


def _stored_config(model: Any) -> Any:
    """Turn a configuration or a model class into a file. Anything else is left for the options."""
    if not hasattr(model, "config_class") and not hasattr(model, "model_type"):
        return model
    from corpusmill._model.configs import store_config

    return store_config(model)


def _checked(callback: Callback | None) -> Callback | None:
    if callback is not None and not callable(callback):
        raise CorpusmillError(f"callback is a function of a step's metrics, not {callback!r:.60}.")
    return callback


def _name_of(given: object, what: str) -> str:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise CorpusmillError(f"{what} is a path or a name, not {given!r:.60}.")
    return str(os.fspath(given))


def _documents_of(corpus: StrPath | Corpus) -> Documents:
    from corpusmill._corpus import documents_of

    return documents_of(open(corpus) if isinstance(corpus, str | os.PathLike) else corpus)
