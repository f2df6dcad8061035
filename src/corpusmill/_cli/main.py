"""The `corpusmill` command. Each handler's docstring is its text in `--help`."""

import io
import json
import os
import shlex
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout, suppress
from typing import Any

import click

import corpusmill
from corpusmill._base.console import Console, printable
from corpusmill._base.machine import spare_full_collections, tune_this_process
from corpusmill._base.redaction import redacted
from corpusmill._cli import cache
from corpusmill._cli.help_pages import Program
from corpusmill._cli.options import Keywords, command, takes_one_value
from corpusmill._curate.settings import CurateOptions
from corpusmill._evaluate.settings import EvalOptions
from corpusmill._export.settings import ExportOptions, PublishOptions
from corpusmill._finetune.settings import FinetuneOptions
from corpusmill._generate.settings import ChatOptions, SampleOptions
from corpusmill._inspect.settings import ShowOptions
from corpusmill._integrations.modelzoo.settings import CerebrasOptions
from corpusmill._parallel.launch import RankError, launch
from corpusmill._prepare.settings import PrepareOptions
from corpusmill._pretrain.settings import PretrainOptions
from corpusmill._search.settings import SearchOptions
from corpusmill._train.settings import DoctorOptions, TrainOptions
from corpusmill._view.settings import ViewOptions
from corpusmill._vocabulary.settings import TokenizerOptions

_REPORT_WAIT = 3.0  # The other ranks wait so many seconds for the first to print an error.
_USUAL_FOR_PREPARING = "tokenizer out text_key template on_error memory"


@click.group(
    cls=Program, context_settings={"max_content_width": 100, "help_option_names": ["-h", "--help"]}
)
@click.version_option(corpusmill.__version__, message="%(version)s")
def app() -> None:
    """From raw text to a pretrained transformer. Any command can be killed and run again.

    `corpusmill COMMAND --help` shows a command's usual options first.
    """


app.add_command(cache.app)


def _only_on_rank0(result: dict[str, Any], options: Keywords) -> dict[str, Any]:
    """End every rank but the first, so that --json prints one result."""
    process = launch()
    if options.get("parallel") and process and process.rank:
        sys.exit(0)
    return result


def _has_piped_input() -> bool:
    with suppress(OSError):
        mode = os.fstat(0).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
    return False


def _read_piped_input() -> str:
    """The line break at a file's end is no part of its text."""
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError:
        raise corpusmill.CorpusmillError("The standard input is not UTF-8. Save it so.") from None


def _only_json_on_stdout(as_json: bool) -> AbstractContextManager[object]:
    return redirect_stdout(sys.stderr) if as_json else nullcontext()


@command(
    app,
    "inputs=INPUT...",
    PretrainOptions,
    usual="model out budget transfer size language time_limit dry_run",
)
def pretrain(inputs: Sequence[str], options: Keywords, as_json: bool) -> dict[str, Any]:
    """Make the tokenizer, the corpus and the model in one go.

    It can also curate the corpus and score the model. An INPUT is a file, a folder, a pattern or a
    URL. The same command again resumes.
    """
    return _only_on_rank0(corpusmill.pretrain(inputs, **options), options)


@command(app, "inputs=INPUT...", TokenizerOptions, usual="out kind vocab_size lowercase language")
def tokenizer(inputs: Sequence[str], options: Keywords, as_json: bool) -> dict[str, Any]:
    """Train a tokenizer on a sample of the text."""
    return corpusmill.train_tokenizer(inputs, options.pop("out", None), **options)


@command(app, "inputs=INPUT...", PrepareOptions, usual=_USUAL_FOR_PREPARING)
def prepare(inputs: Sequence[str], options: Keywords, as_json: bool) -> dict[str, Any]:
    """Tokenize text into a corpus, reusing earlier work.

    An INPUT is a file, a folder, a pattern, a URL or hf://owner/data-set.
    """
    tune_this_process()
    return corpusmill.prepare(inputs, options.pop("tokenizer", None), **options).report or {}


@command(app, "inputs=INPUT...", PrepareOptions, usual=_USUAL_FOR_PREPARING)
def explain(inputs: Sequence[str], options: Keywords, as_json: bool) -> dict[str, Any]:
    """Say what `prepare` would reuse or redo, and why. Nothing is written."""
    return corpusmill.explain(inputs, options.pop("tokenizer", None), **options)


@command(app, "CORPUS", CurateOptions, usual="out near_duplicates language rules exclude")
def curate(corpus: str, options: Keywords, as_json: bool) -> dict[str, Any]:
    """Report on a corpus, or deduplicate and filter it. No token is copied.

    A selection opens wherever a corpus does. Another threshold measures nothing again.
    """
    tune_this_process()
    with _only_json_on_stdout(as_json):
        return corpusmill.curate(corpus, **options)


@command(app, "CORPUS", ShowOptions, usual="seq_len rows objective")
def show(corpus: str, options: Keywords, as_json: bool) -> dict[str, Any]:
    """Print a corpus's counts and rows. The trained tokens are coloured."""
    return corpusmill.show(corpus, quiet=as_json, **options)


@command(app, "TARGET...", ViewOptions, usual="port no_browser seq_len")
def view(target: Sequence[str], options: Keywords, as_json: bool) -> dict[str, Any]:
    """See rows, loss curves and samples in the browser. Ctrl-C ends it.

    TARGET is a corpus, a run, or a folder or file of Cerebras HDF5. Several runs are compared.
    """
    tune_this_process()
    with corpusmill.view(target, **options) as viewer, suppress(KeyboardInterrupt):
        if as_json:
            print(json.dumps({"url": viewer.url}), flush=True)
        while True:
            time.sleep(3600)
    sys.exit(0)


@command(app, "corpus=CORPUS|RUN", ExportOptions, usual="format out quantize seq_len")
def export(corpus: str, options: Keywords, as_json: bool) -> dict[str, Any]:
    """Write a corpus for another trainer, or a model as GGUF.

    A model can also become a Hugging Face folder.
    """
    return corpusmill.export(
        corpus, options.pop("format", None), options.pop("out", None), **options
    )


@command(app, "", CerebrasOptions, usual="config")
def cerebras(options: Keywords, as_json: bool) -> dict[str, Any]:
    """Write the HDF5 files of a Cerebras ModelZoo configuration."""
    return corpusmill.cerebras(options.pop("config", None), **options)


@command(
    app,
    "CORPUS...",
    TrainOptions,
    usual="model out size budget steps init transfer time_limit dry_run",
)
def train(corpus: Sequence[str], options: Keywords, as_json: bool) -> dict[str, Any]:
    """Train a model on a corpus. The same command again resumes from the last checkpoint.

    Several corpora are mixed by their shares of the tokens, as in web:0.7 books:0.3.
    """
    return _only_on_rank0(corpusmill.train(corpus, **options), options)


@command(app, "models=MODEL...", EvalOptions, usual="text pairs test")
def eval_(models: Sequence[str], options: Keywords, as_json: bool) -> dict[str, Any]:
    """Score models on a test set, on text or on minimal pairs.

    A MODEL is a run, finished or not, a checkpoint, a Hugging Face folder or a Hub name.
    """
    with _only_json_on_stdout(as_json):
        return corpusmill.eval(models, **options)


@command(app, "MODEL FILE", FinetuneOptions, usual="out task test text_key label_key")
def finetune(model: str, file: str, options: Keywords, as_json: bool) -> dict[str, Any]:
    """Teach a model labels, tags, numbers or search. The same command again resumes.

    MODEL is a run, finished or not, a checkpoint, a Hugging Face folder or a Hub name. FILE has
    the labelled examples; for --task embed, queries with their passages, or any text.
    """
    with _only_json_on_stdout(as_json):
        result = corpusmill.finetune(model, file, **options)
    if result["status"] == "worse" and result["best_step"]:  # A script must not go on with it.
        if as_json:
            print(json.dumps(result))
        sys.exit(1)
    return result


@command(app, "MODEL FILE QUERY", SearchOptions, usual="top text_key")
def search(model: str, file: str, query: str, options: Keywords, as_json: bool) -> dict[str, Any]:
    """Find records by the meaning and words of a query. Each record is embedded only once.

    MODEL is an embedder from `finetune --task embed`, or a published one. FILE is anything that
    `prepare` reads, or a corpus.
    """
    with _only_json_on_stdout(as_json):
        return corpusmill.search(model, file, query, **options)


@command(app, "", DoctorOptions)
def doctor(options: Keywords, as_json: bool) -> dict[str, Any]:
    """Check this machine's kernels and training speed."""
    with _only_json_on_stdout(as_json):
        return corpusmill.doctor(**options)


@command(app, "run=MODEL [PROMPT]", SampleOptions, usual="tokens temperature input out")
def sample(run: str, prompt: str | None, options: Keywords, as_json: bool) -> dict[str, Any]:
    """Generate text, fill in masks or predict labels. It can also write a template's field.

    MODEL is a run, finished or not, a checkpoint, a Hugging Face folder or a Hub name.
    """
    if prompt is None and not options.keys() & {"field", "input"} and _has_piped_input():
        Console().say("Reading the prompt from standard input.")
        prompt = _read_piped_input()
    result = corpusmill.sample(run, prompt or "", **options)
    if not as_json and "text" in result:
        print(printable(result["text"]))
        for number, guesses in enumerate(result.get("masks", ()), start=1):
            choices = ", ".join(f"{g['token']} ({g['probability']:.1%})" for g in guesses)
            print(printable(f"  mask {number}: {choices}"))
        for guess in result.get("labels", ()):
            print(printable(f"  {guess['probability']:6.1%}  {guess['label']}"))
        for entity in result.get("entities", ()):
            print(
                printable(
                    "  {probability:6.1%}  {type}: {text} ({start} to {end})".format(**entity)
                )
            )
    return result


@command(app, "MODEL", ChatOptions, usual="system temperature")
def chat(model: str, options: Keywords, as_json: bool) -> dict[str, Any]:
    """Talk to a model. Each line that is typed or piped in gets an answer.

    MODEL is a run, finished or not, a checkpoint, a Hugging Face folder or a Hub name.
    """
    with _only_json_on_stdout(as_json):
        return corpusmill.chat(model, **options)


@command(app, "RUN REPO", PublishOptions)
def publish(run: str, repo: str, options: Keywords, as_json: bool) -> dict[str, Any]:
    """Upload a model to the Hugging Face Hub. REPO is owner/name."""
    return corpusmill.publish(run, repo, **options)


@app.command()
@click.argument("job", type=click.Choice(["train"]), required=False)  # SageMaker adds it.
def sagemaker(job: str | None) -> None:
    """Run a SageMaker training job, inside its container.

    The hyperparameters are the options of `pretrain`, or of `train` if the channel is a corpus.
    """
    corpusmill.sagemaker()


def main() -> None:
    spare_full_collections()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may lack a sample's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app.main(prog_name="corpusmill", standalone_mode=False))
    except click.ClickException as error:
        if not _is_reported_by_another_rank():
            said = error.format_message()  # It may repeat an argument as it was typed.
            safe = printable(redacted(said))
            (error if safe == said else click.UsageError(safe)).show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
    except UnicodeEncodeError as error:  # Only a name that was never UTF-8 can cause this.
        print(
            printable(
                f"Error: {error.object:.200} has a byte that is not UTF-8, so it cannot be stored. "
                "Rename that file or folder, or work in another."
            ),
            file=sys.stderr,
        )
        sys.exit(2)
    except corpusmill.CorpusmillError as error:
        if isinstance(error.__cause__, OSError):
            _drop_unwritten_output()
        if isinstance(error, RankError) or not _is_reported_by_another_rank():
            print(printable(f"Error: {_with_whole_command(error)}"), file=sys.stderr)
        sys.exit(1 if isinstance(error, RankError) else 2)


def _with_whole_command(error: corpusmill.CorpusmillError) -> str:
    """Put this command before the flags that an error advises, unless it holds a secret."""
    command = shlex.join(["corpusmill", *_without_replaced(sys.argv[1:], error.add_flags)])
    if not error.add_flags or redacted(command) != command:
        return str(error)
    return f"{error.message}\n  {command} {shlex.join(error.add_flags)}"


def _without_replaced(arguments: list[str], advised: Sequence[str]) -> Iterator[str]:
    """Leave out the options that the advice gives another value, since two would be refused."""
    command = app.commands.get(arguments[0]) if arguments else None
    options = filter(takes_one_value, command.params if command else ())
    replaced = {name for option in options for name in option.opts}.intersection(advised)
    words = iter(arguments)
    for word in words:
        if word in replaced:
            next(words, None)
        elif word.partition("=")[0] not in replaced:
            yield word


def _drop_unwritten_output() -> None:
    """If stdout has failed, Python would fail on it again as it ends, with status 120."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _is_reported_by_another_rank() -> bool:
    """All ranks meet the same mistake, and the first on each machine reports it."""
    process = launch()
    if not process or not process.local_rank or sys.argv[1:2] not in (["train"], ["pretrain"]):
        return False
    time.sleep(_REPORT_WAIT)  # torchrun ends all ranks as soon as one has ended.
    return True
