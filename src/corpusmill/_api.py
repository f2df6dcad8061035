"""The public functions. Each imports its stage when called, so that `import` stays quick."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, require
from corpusmill._base.settings import build, refuse_unknown
from corpusmill._prepare.settings import PREPARE_SETTINGS
from corpusmill._train.settings import TRAIN_SETTINGS, PublishSettings, SampleSettings
from corpusmill._vocabulary.settings import TOKENIZER_SETTINGS, VocabularySettings

if TYPE_CHECKING:
    from corpusmill._corpus import Corpus

StrPath = str | os.PathLike[str]
PRETRAIN_SETTINGS = (*TRAIN_SETTINGS, VocabularySettings, *PREPARE_SETTINGS)


def prepare(
    inputs: StrPath | Iterable[StrPath],
    tokenizer: StrPath,
    out: StrPath | None = None,
    *,
    quiet: bool = False,
    **options: Any,
) -> Corpus:
    """Tokenize files, folders, patterns or URLs into a corpus, doing only what is not done yet.

    The options are those of `corpusmill prepare`, with underscores: `text_key="body"`.
    """
    from corpusmill._prepare.processes import head_start

    options |= {"tokenizer": tokenizer, "out": out}
    with head_start(inputs, options) as early:
        from corpusmill._corpus import Corpus
        from corpusmill._prepare import commands

        return Corpus(*commands.prepare(inputs, options, Console(quiet), early))


def explain(
    inputs: StrPath | Iterable[StrPath],
    tokenizer: StrPath,
    out: StrPath | None = None,
    *,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Say what `prepare` would reuse or redo with these arguments, and why. Nothing is written."""
    from corpusmill._prepare import commands

    return commands.explain(inputs, options | {"tokenizer": tokenizer, "out": out}, Console(quiet))


def open(path: StrPath, *, fingerprint: str | None = None) -> Corpus:
    """Open a corpus's current version, or the earlier one with this fingerprint."""
    from corpusmill._corpus import open_corpus
    from corpusmill._store.folder import Folder

    return open_corpus(Folder(path), fingerprint)


def train(
    corpus: StrPath | Corpus,
    model: StrPath | None = None,
    out: StrPath | None = None,
    *,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Train a model on a corpus, or go on with the run in `out`. Returns what `--json` prints.

    The options are those of `corpusmill train`, with underscores: `seq_len=512`.
    """
    began = time.monotonic()
    refuse_unknown(options, *TRAIN_SETTINGS)
    _require_training("Training")
    from corpusmill._store.folder import Folder
    from corpusmill._train import session

    source: tuple[Folder, str | None]
    if isinstance(corpus, str | os.PathLike):
        source = Folder(corpus), None
    elif isinstance(corpus, list | tuple):
        raise CorpusmillError("A run trains on one corpus. Prepare all the inputs into one.")
    else:
        source = Folder(corpus.path), corpus.fingerprint
    return session.train(
        source[0], source[1], options | {"model": model, "out": out}, Console(quiet), began
    )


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
    inputs: StrPath | Iterable[StrPath], out: StrPath, *, quiet: bool = False, **options: Any
) -> dict[str, Any]:
    """Train a tokenizer on a sample of the inputs, with the options of `corpusmill tokenizer`."""
    from corpusmill._read.sources import paths_of
    from corpusmill._vocabulary import command

    refuse_unknown(options, *TOKENIZER_SETTINGS)
    return command.train_tokenizer(paths_of(inputs), options | {"out": out}, Console(quiet))


def pretrain(
    inputs: StrPath | Iterable[StrPath],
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
    from corpusmill._read.sources import paths_of

    options |= {"model": model, "out": out}
    return _pretrain.pretrain(paths_of(inputs), options, Console(quiet), began)


def publish(run: StrPath, repo: str, *, quiet: bool = False, **options: Any) -> dict[str, Any]:
    """Upload a run's model, its tokenizer and a model card to the Hugging Face Hub."""
    refuse_unknown(options, PublishSettings)
    _require_training("Publishing")
    from corpusmill._train import publishing
    from corpusmill._train.run import Run

    return publishing.publish(Run(run), repo, build(PublishSettings, options), Console(quiet))


def _require_training(purpose: str) -> None:
    for module in ("torch", "transformers"):
        require(module, "train", purpose)
