"""The public functions. Each imports its stage when called, so that `import` stays quick."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from corpusmill._base.console import Console
from corpusmill._base.errors import require
from corpusmill._base.settings import build, refuse_unknown
from corpusmill._cerebras.settings import CerebrasSettings
from corpusmill._export.settings import EXPORT_SETTINGS
from corpusmill._inspect.settings import SHOW_SETTINGS
from corpusmill._prepare.settings import PREPARE_SETTINGS
from corpusmill._train.settings import TRAIN_SETTINGS, PublishSettings, SampleSettings
from corpusmill._view.settings import VIEW_SETTINGS
from corpusmill._vocabulary.settings import TOKENIZER_SETTINGS, VocabularySettings

if TYPE_CHECKING:
    from corpusmill._corpus import Corpus
    from corpusmill._rows.mixture import Mixture
    from corpusmill._rows.rows import Rows
    from corpusmill._view.viewer import Viewer

StrPath = str | os.PathLike[str]
PRETRAIN_SETTINGS = (*TRAIN_SETTINGS, VocabularySettings, *PREPARE_SETTINGS)


def prepare(
    inputs: StrPath | Iterable[Any],
    tokenizer: StrPath,
    out: StrPath | None = None,
    *,
    quiet: bool = False,
    **options: Any,
) -> Corpus:
    """Tokenize files, folders, patterns or URLs into a corpus, doing only what is not done yet.

    `inputs` may also be the records themselves: any iterable of dicts, or a `datasets.Dataset`.
    The options are those of `corpusmill prepare`, with underscores: `text_key="body"`.
    """
    from corpusmill._prepare.head_start import head_start

    options |= {"tokenizer": tokenizer, "out": out}
    with head_start(inputs, options) as early:
        from corpusmill._corpus import Corpus
        from corpusmill._prepare import commands
        from corpusmill._read.sources import inputs_of

        return Corpus(*commands.prepare(inputs_of(inputs), options, Console(quiet), early))


def explain(
    inputs: StrPath | Iterable[Any],
    tokenizer: StrPath,
    out: StrPath | None = None,
    *,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Say what `prepare` would reuse or redo with these arguments, and why. Nothing is written."""
    from corpusmill._prepare import commands
    from corpusmill._read.sources import inputs_of

    options |= {"tokenizer": tokenizer, "out": out}
    return commands.explain(inputs_of(inputs), options, Console(quiet))


def open(path: StrPath, *, fingerprint: str | None = None) -> Corpus:
    """Open a corpus's current version, or the earlier one with this fingerprint."""
    from corpusmill._corpus import open_corpus
    from corpusmill._store.folder import Folder

    return open_corpus(Folder(path), fingerprint)


def train(
    corpus: StrPath | Corpus | Iterable[StrPath | Corpus] | Mapping[Any, float],
    model: StrPath | None = None,
    out: StrPath | None = None,
    *,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Train a model on a corpus, or go on with the run in `out`. Returns what `--json` prints.

    Several corpora are mixed: `{"web": 0.7, "books": 0.3}`, or a list to mix them by size.
    The options are those of `corpusmill train`, with underscores: `seq_len=512`.
    """
    began = time.monotonic()
    refuse_unknown(options, *TRAIN_SETTINGS)
    _require_training("Training")
    from corpusmill._train import session

    return session.train(corpus, options | {"model": model, "out": out}, Console(quiet), began)


def mix(weights: Mapping[Rows, float]) -> Mixture:
    """One training order over several corpora's rows, each with its share of the tokens."""
    from corpusmill._rows.mixture import Mixture

    return Mixture(list(weights), list(weights.values()))


def show(corpus: StrPath | Corpus, *, quiet: bool = False, **options: Any) -> dict[str, Any]:
    """Print a corpus's account and some of its rows. Returns what `--json` prints.

    The options are those of `corpusmill show`, with underscores: `seq_len=512`.
    """
    from corpusmill._inspect import terminal

    refuse_unknown(options, *SHOW_SETTINGS)
    return terminal.show(_opened(corpus)._documents, options, quiet)


def view(target: StrPath | Corpus, *, quiet: bool = False, **options: Any) -> Viewer:
    """Open a page on a corpus, a run or HDF5 files: inline in a notebook, else in the browser.

    It is served in the background until `close()`. The options are those of `corpusmill view`.
    """
    from corpusmill._view.viewer import Viewer

    refuse_unknown(options, *VIEW_SETTINGS)
    return Viewer(target, options, Console(quiet))


def export(
    corpus: StrPath | Corpus, format: str, out: StrPath, *, quiet: bool = False, **options: Any
) -> dict[str, Any]:
    """Write a corpus for another trainer, with the options of `corpusmill export`."""
    from corpusmill._export import command

    refuse_unknown(options, *EXPORT_SETTINGS)
    options |= {"format": format, "out": out}
    return command.export(_opened(corpus)._documents, options, Console(quiet))


def cerebras(config: StrPath, *, quiet: bool = False, **options: Any) -> dict[str, Any]:
    """Run a ModelZoo preprocessing configuration. Its paths start at the working directory."""
    from corpusmill._cerebras import command

    refuse_unknown(options, CerebrasSettings)
    return command.cerebras(build(CerebrasSettings, options | {"config": config}), Console(quiet))


def _opened(corpus: StrPath | Corpus) -> Corpus:
    return open(corpus) if isinstance(corpus, str | os.PathLike) else corpus


def sample(
    run: StrPath, prompt: str = "", *, quiet: bool = False, **options: Any
) -> dict[str, Any]:
    """Continue a prompt with a run's model, or fill in its masks. The answer is `text`."""
    refuse_unknown(options, SampleSettings)
    _require_training("Sampling")
    from corpusmill._train import sampling
    from corpusmill._train.run import Run

    return sampling.sample(Run(run), prompt, build(SampleSettings, options), Console(quiet))


def train_tokenizer(
    inputs: StrPath | Iterable[Any], out: StrPath, *, quiet: bool = False, **options: Any
) -> dict[str, Any]:
    """Train a tokenizer on a sample of the inputs, with the options of `corpusmill tokenizer`."""
    from corpusmill._read.sources import inputs_of
    from corpusmill._vocabulary import command

    refuse_unknown(options, *TOKENIZER_SETTINGS)
    return command.train_tokenizer(inputs_of(inputs), options | {"out": out}, Console(quiet))


def pretrain(
    inputs: StrPath | Iterable[Any],
    model: StrPath | None = None,
    out: StrPath | None = None,
    *,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """From text to a model: `train_tokenizer`, `prepare` and `train`, all inside `out`."""
    began = time.monotonic()
    refuse_unknown(options, *PRETRAIN_SETTINGS)
    _require_training("Training")
    from corpusmill import _pretrain
    from corpusmill._read.sources import inputs_of

    options |= {"model": model, "out": out}
    return _pretrain.pretrain(inputs_of(inputs), options, Console(quiet), began)


def publish(run: StrPath, repo: str, *, quiet: bool = False, **options: Any) -> dict[str, Any]:
    """Upload a run's model, its tokenizer and a model card to the Hugging Face Hub."""
    refuse_unknown(options, PublishSettings)
    _require_training("Publishing")
    from corpusmill._train import publishing
    from corpusmill._train.run import Run

    return publishing.publish(Run(run), repo, build(PublishSettings, options), Console(quiet))


def _require_training(purpose: str) -> None:
    require("torch", "train", purpose)
    require("transformers", "train", purpose, major=5)  # 4 lets packed documents see each other
