"""The `corpusmill` command."""

import sys
from typing import Annotated, Any

import typer

import corpusmill
from corpusmill._api import PRETRAIN_SETTINGS
from corpusmill._base.console import printable
from corpusmill._cli import cache
from corpusmill._cli.options import Options, command, needed
from corpusmill._prepare.settings import PREPARE_SETTINGS
from corpusmill._train.settings import TRAIN_SETTINGS, PublishSettings, SampleSettings
from corpusmill._vocabulary.settings import TOKENIZER_SETTINGS

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Inputs = Annotated[
    list[str] | None,
    typer.Argument(metavar="INPUT...", help="Files, folders, patterns, URLs or hf://data-sets."),
]
Corpora = Annotated[
    list[str] | None, typer.Argument(metavar="CORPUS", help="A folder made by `prepare`.")
]
RunFolder = Annotated[str | None, typer.Argument(metavar="RUN", help="The folder of a run.")]
Repo = Annotated[str | None, typer.Argument(metavar="REPO", help="Its name there: owner/name.")]
Prompt = Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="The text to start from.")]


@app.callback(invoke_without_command=True)
def _top(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """From raw text to a pretrained transformer. Any command can be killed and run again."""
    if version:
        print(corpusmill.__version__)
        raise typer.Exit


@command(app, *PRETRAIN_SETTINGS)
def pretrain(inputs: Inputs, options: Options, as_json: bool) -> dict[str, Any]:
    """From text to a model: tokenizer, corpus and training. Run it again to go on."""
    return corpusmill.pretrain(needed(inputs, "An input"), **options)


@command(app, *TOKENIZER_SETTINGS)
def tokenizer(inputs: Inputs, options: Options, as_json: bool) -> dict[str, Any]:
    """Train a tokenizer on a sample of the text."""
    out = options.pop("out", None)
    return corpusmill.train_tokenizer(needed(inputs, "An input"), out, **options)


@command(app, *PREPARE_SETTINGS)
def prepare(inputs: Inputs, options: Options, as_json: bool) -> dict[str, Any]:
    """Tokenize text into a corpus, doing only what is not done yet."""
    tokenizer = options.pop("tokenizer", None)
    return corpusmill.prepare(needed(inputs, "An input"), tokenizer, **options).report or {}


@command(app, *PREPARE_SETTINGS)
def explain(inputs: Inputs, options: Options, as_json: bool) -> dict[str, Any]:
    """Say what `prepare` would reuse or redo, and why. Nothing is written."""
    tokenizer = options.pop("tokenizer", None)
    return corpusmill.explain(needed(inputs, "An input"), tokenizer, **options)


@command(app, *TRAIN_SETTINGS)
def train(corpus: Corpora, options: Options, as_json: bool) -> dict[str, Any]:
    """Train a model on a corpus. The same command again goes on from the last checkpoint."""
    given = needed(corpus, "A corpus")
    return corpusmill.train(given[0] if len(given) == 1 else given, **options)


@command(app, SampleSettings)
def sample(run: RunFolder, prompt: Prompt, options: Options, as_json: bool) -> dict[str, Any]:
    """Continue a prompt with a run's model, or fill in its [MASK]s."""
    result = corpusmill.sample(needed(run, "A run"), prompt or "", **options)
    if not as_json:
        print(printable(result["text"]))
        for number, guesses in enumerate(result.get("masks", ()), start=1):
            choices = ", ".join(f"{g['token']} ({g['probability']:.1%})" for g in guesses)
            print(printable(f"  mask {number}: {choices}"))
    return result


@command(app, PublishSettings)
def publish(run: RunFolder, repo: Repo, options: Options, as_json: bool) -> dict[str, Any]:
    """Upload a run's model, its tokenizer and a model card to the Hugging Face Hub."""
    return corpusmill.publish(needed(run, "A run"), needed(repo, "A repository"), **options)


app.add_typer(cache.app, name="cache")


def main() -> None:
    try:
        app(prog_name="corpusmill")
    except corpusmill.CorpusmillError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2)
