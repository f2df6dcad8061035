"""The corpora of a run, with their weights: as given, and as the run began with them."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.urls import is_url
from corpusmill._corpus import Corpus, documents_of, open_corpus
from corpusmill._rows.mixture import check_mixable
from corpusmill._shape.chat_templates import templates_in
from corpusmill._store.folder import CorpusFolder
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train.recipe import Part, Recipe
from corpusmill._train.run import CorpusFacts, Run, RunState


@dataclass
class Corpora:
    members: list[Corpus]
    weights: list[float] | None  # None: each by its size

    @classmethod
    def given(cls, given: Any) -> "Corpora":
        """A corpus or its path, a list of those, each with `:weight` or none, or a mapping."""
        if isinstance(given, Mapping):
            pairs = list(given.items())
        else:
            is_many = isinstance(given, Iterable) and not isinstance(given, str | Corpus)
            pairs = [_weighed(item) for item in (given if is_many else [given])]
        weights = [_weight(name, weight) for name, weight in pairs if weight is not None]
        if not pairs or 0 < len(weights) < len(pairs):
            raise CorpusmillError(
                "Give each corpus a weight, as in web:0.7 books:0.3, or none to mix them by size."
            )
        members = [c if isinstance(c, Corpus) else open_corpus(CorpusFolder(c)) for c, _ in pairs]
        check_mixable([documents_of(corpus) for corpus in members])
        for corpus in members:
            _check_trainable(corpus)
        shares = [round(weight / sum(weights), 12) for weight in weights]
        return cls(members, shares if len(shares) > 1 else None)

    def parts(self) -> list[Part]:
        return [Part(c.fingerprint, w) for c, w in zip_longest(self.members, self.weights or ())]

    def tokenizer(self, console: Console) -> Tokenizer:
        """That of a corpus of chats, if there is one, since it has their template."""
        chats = [corpus for corpus in self.members if documents_of(corpus).holds["chats"]]
        first, *others = (
            documents_of(corpus).load_tokenizer() for corpus in chats or self.members[:1]
        )
        if any(templates_in(other.config) != templates_in(first.config) for other in others):
            console.warn(f"the chat templates differ. The model gets that of {chats[0].path}.")
        return first

    def facts(self) -> CorpusFacts:
        first, members = self.members[0], self.members
        return CorpusFacts(
            path=str(first.path),
            documents=sum(map(len, members)),
            tokens=sum(corpus.tokens for corpus in members),
            tokenizer=documents_of(first).tokenizer,
            others=[str(corpus.path) for corpus in members[1:]],
            has_chats=any(documents_of(corpus).holds["chats"] for corpus in members),
        )

    def as_begun(self, run: Run, record: RunState, kept: Recipe, console: Console) -> "Corpora":
        assert record.corpus
        paths = [record.corpus.path, *record.corpus.others]
        parts = kept.mixture or [Part(kept.fingerprint, None)]
        weights = [part.weight for part in parts]
        if len(parts) != len(self.members) or weights != [part.weight for part in self.parts()]:
            was = " ".join(f"{p}:{w:g}" if w else p for p, w in zip(paths, weights, strict=True))
            raise CorpusmillError(
                f"The run {run} began on {was}, and this call has another mixture. Give the same, "
                f"or start a new run in another --out; --init {run} takes its model along."
            )
        members = []
        for corpus, part, path in zip(self.members, parts, paths, strict=True):
            folder = CorpusFolder(corpus.path)
            if corpus.fingerprint != part.fingerprint:
                if not folder.version(part.fingerprint).exists():
                    raise _other_corpus(run, record.corpus, path, corpus)
                console.say(
                    f"{folder} has a newer version. This run stays on the one that it began with."
                )
                corpus = open_corpus(folder, part.fingerprint)
            members.append(corpus)
        return Corpora(members, self.weights)


def _other_corpus(run: Run, was: CorpusFacts, path: str, corpus: Corpus) -> CorpusmillError:
    how, now = "other text", documents_of(corpus).tokenizer
    if now.identity != was.tokenizer.identity:
        how = f"another tokenizer ({now.name}, not {was.tokenizer.name})"
    elif not was.others:
        how += f" ({len(corpus):,} documents, where that had {was.documents:,})"
    return CorpusmillError(
        f"The run {run} began on the corpus {path}, and the corpus {CorpusFolder(corpus.path)} has "
        f"{how}. Give that corpus, or start a new run in another --out; --init {run} takes its "
        "model along."
    )


def _weighed(item: Any) -> tuple[Any, Any]:
    if isinstance(item, tuple | list) and len(item) == 2:
        return item[0], item[1]
    if not isinstance(item, str | os.PathLike | Corpus):
        raise CorpusmillError(f"A corpus is a folder made by `prepare`, not {item!r:.60}.")
    if isinstance(item, str) and not os.path.exists(item):
        path, _, weight = item.rpartition(":")
        if path and not {"/", "\\"} & set(weight) and (_is_number(weight) or not is_url(item)):
            return path, weight
    return item, None


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-\d.]+%?", text))


def _weight(name: object, given: Any) -> float:
    try:
        weight = float(str(given).removesuffix("%"))
    except ValueError:
        weight = math.nan
    if not 0 < weight < math.inf:
        raise CorpusmillError(f"The weight of {name} cannot be {given}. Give a number above 0.")
    return weight


def _check_trainable(corpus: Corpus) -> None:
    for kind, what in (("pairs", "preference pairs"), ("images", "images")):
        if documents_of(corpus).holds[kind]:
            raise CorpusmillError(
                f"{CorpusFolder(corpus.path)} holds {what}, and `train` trains language models on "
                "text. "
                "Give its rows to a trainer for those: `corpus.rows()`, or `corpusmill export`."
            )
