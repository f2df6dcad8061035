"""The public functions. Each imports its stage when called, so that `import` stays quick."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from corpusmill._base.console import Console

if TYPE_CHECKING:
    from corpusmill._corpus import Corpus

StrPath = str | os.PathLike[str]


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
    from corpusmill._corpus import Corpus
    from corpusmill._prepare import commands

    options |= {"tokenizer": tokenizer, "out": out}
    return Corpus(*commands.prepare(inputs, options, Console(quiet)))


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
