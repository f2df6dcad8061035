"""The corpora that a run trains on: opening them, their weights, and the versions it began on."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import msgspec

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, DamagedError
from corpusmill._base.urls import is_url
from corpusmill._corpus import Corpus, documents_of, open_documents
from corpusmill._read.sources import storable
from corpusmill._rows.mixture import check_mixable
from corpusmill._run.folder import Addition, CorpusInfo, PromptTemplate, Run, SampleInfo
from corpusmill._run.recipe import CorpusEntry, Recipe
from corpusmill._shape.chat_templates import templates_in
from corpusmill._store.documents import Documents
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.selected import SelectedDocuments
from corpusmill._store.token_statistics import unknown_share
from corpusmill._tokenize.tokenizer import Tokenizer, vocabulary

_MOST_SOURCES = 20
_LOOKED_AT = 32
TOO_MANY_UNKNOWN = 0.05


def location_of(corpus: Documents) -> str:
    """Return a corpus's absolute path, or its URL in a form that is fit to store and print."""
    return str(corpus.folder if corpus.folder.is_remote else corpus.folder.path)


def _source_name(argument: str) -> str:
    """Only a data set on the Hub is public enough to be named in full."""
    return (
        argument if argument.startswith("hf://") else re.split(r"[/\\]", argument.rstrip("/"))[-1]
    )


def space_ids(tokenizer: Tokenizer) -> list[int]:
    ids = vocabulary(msgspec.json.decode(tokenizer.json))
    return [ids[space] for space in ("Ġ", "▁") if space in ids]


def _has_lone_space(corpus: Documents, tokenizer: Tokenizer) -> bool:
    """Tell whether most of the first documents have a space token before their first target."""
    table = corpus.table(0, min(len(corpus), _LOOKED_AT))
    spaces = space_ids(tokenizer)
    lengths = enumerate(table.prompt_lengths().tolist())
    return 2 * sum(n > 0 and corpus.document(i)[n - 1] in spaces for i, n in lengths) > len(table)


@dataclass
class Corpora:
    """The corpora that a run trains on."""

    members: list[Documents]
    weights: list[float] | None  # They add up to 1. Without them, each corpus counts by its size.
    # A run that has only a sample may have added these versions to it.
    added: list[Documents] = field(default_factory=list)
    additions: list[Addition] = field(default_factory=list)
    share: float = 1.0  # For planning, the counts of tokens are those of a whole with this share.

    @classmethod
    def open(cls, given: Any) -> Corpora:
        """Open a corpus, a list of corpora, or a mapping from corpora to weights.

        Each is a `Corpus` or a path. In a list, a path may end in its weight, as in "web:0.7".
        """
        if isinstance(given, Mapping):
            pairs = list(given.items())
        elif isinstance(given, Iterable) and not isinstance(given, str | Corpus):
            pairs = [_split_weight(item) for item in given]
        else:
            pairs = [_split_weight(given)]
        weights = [_parse_weight(name, weight) for name, weight in pairs if weight is not None]
        if not pairs or 0 < len(weights) < len(pairs):
            raise CorpusmillError(
                "Give each corpus a weight, as in web:0.7 books:0.3, or none to mix them by size."
            )
        members = [
            documents_of(item) if isinstance(item, Corpus) else open_documents(CorpusFolder(item))
            for item, _ in pairs
        ]
        check_mixable(members)
        shares = [round(weight / sum(weights), 12) for weight in weights]
        return cls(members, shares if len(shares) > 1 else None)

    @property
    def tokens(self) -> int:
        return round(sum(corpus.tokens for corpus in self.versions) / self.share)

    @property
    def versions(self) -> list[Documents]:
        return self.members + self.added

    def with_additions(self, first: str, additions: list[Addition]) -> Corpora:
        """Go back to the version `first` of the one corpus, and open what was added to it."""
        folder = self.members[0].folder
        for fingerprint in (first, *(addition.fingerprint for addition in additions)):
            if not folder.version(fingerprint).exists():
                raise DamagedError(
                    f"{folder} lacks a part of the run's text. Run the run's `pretrain` command, "
                    "which prepares it again."
                )
        added = [open_documents(folder, addition.fingerprint) for addition in additions]
        members = [open_documents(folder, first)]
        return replace(self, members=members, added=added, additions=additions)

    @property
    def tokens_of_a_pass(self) -> float:
        """Training has had so many tokens once it has been through every corpus."""
        if not self.weights:
            return self.tokens
        return max(c.tokens / weight for c, weight in zip(self.members, self.weights, strict=True))

    def entries(self) -> list[CorpusEntry]:
        pairs = zip_longest(self.members, self.weights or ())
        return [CorpusEntry(corpus.fingerprint, weight) for corpus, weight in pairs]

    def short_names(self) -> list[str]:
        """Name each corpus by its folder, and by its place in the mixture if names repeat."""
        names = [os.path.basename(location_of(corpus).rstrip("/")) for corpus in self.members]
        return [
            storable(name if names.count(name) == 1 else f"{name}-{number}")
            for number, name in enumerate(names, start=1)
        ]

    def load_tokenizer(self) -> Tokenizer:
        """Load the tokenizer, from a corpus of chats if there is one, since that has a template."""
        return next((c for c in self.members if c.holds["chats"]), self.members[0]).load_tokenizer()

    def refuse_if_unfit(self) -> None:
        """Keep a new run from text that is lost in part, and from chats in two forms."""
        for corpus in self.members:
            if (share := unknown_share(corpus)) > TOO_MANY_UNKNOWN:
                raise CorpusmillError(
                    f"The tokenizer {corpus.tokenizer.name} cannot write the text of "
                    f"{corpus.folder}: {share:.0%} of it is the unknown token. Take a model and "
                    "tokenizer that know its language, or train both on it: corpusmill pretrain "
                    "TEXT --model roberta --out RUN, whose tokenizer can write any text."
                )
        chats = [corpus for corpus in self.members if corpus.holds["chats"]]
        templates = [templates_in(corpus.load_tokenizer().config) for corpus in chats]
        for corpus, template in zip(chats, templates, strict=True):
            if template != templates[0]:
                raise CorpusmillError(
                    f"{chats[0].folder} and {corpus.folder} have different chat templates, and a "
                    "model has only one. Prepare both with the same --chat-template."
                )

    def info(self, tokenizer: Tokenizer, recipe: Recipe) -> CorpusInfo:
        """Describe the corpora for the run's state. The model's tokenizer may have added tokens."""
        first, *others = map(location_of, self.members)
        sources = (name for corpus in self.members for name in corpus.manifest.arguments)
        newest = self.added[-1:] or self.members  # Its curation and its slice come after all.
        ends = [(c.manifest.slices[-1].high, c.manifest) for c in newest if c.manifest.slices]
        return CorpusInfo(
            path=first,
            documents=sum(map(len, self.versions)),
            tokens=self.tokens,
            tokenizer=tokenizer.info,
            other_paths=others,
            has_chats=any(corpus.holds["chats"] for corpus in self.members),
            curation=[c.selection.curation for c in newest if isinstance(c, SelectedDocuments)],
            sources=list(dict.fromkeys(map(_source_name, sources)))[:_MOST_SOURCES],
            template=self._template(recipe, tokenizer),
            samples=[SampleInfo(end, manifest.unsampled) for end, manifest in ends if end < 1],
        )

    def _template(self, recipe: Recipe, tokenizer: Tokenizer) -> PromptTemplate | None:
        """Return that of the first corpus that has one."""
        cutting = recipe.data.per_document
        for corpus in self.members:
            if text := corpus.manifest.shaping.get("template"):
                train_on = list(corpus.manifest.shaping.get("train_on", ()))
                cut = list(cutting.cut_field), cutting.cut_side
                is_given_space = not recipe.learns_answers and _has_lone_space(corpus, tokenizer)
                return PromptTemplate(text, train_on, *cut, is_given_space)
        return None

    def original_versions(
        self, run: Run, recipe: Recipe, original: CorpusInfo, console: Console
    ) -> Corpora:
        """Return the versions that a run began on, or refuse these as other corpora."""
        weights = [entry.weight for entry in recipe.data.corpora]
        if weights != [entry.weight for entry in self.entries()]:
            pairs = zip(original.paths, weights, strict=True)
            was = " ".join(f"{path}:{weight:g}" if weight else path for path, weight in pairs)
            raise CorpusmillError(
                f"The run {run} began on {was}, and this call has another mixture. Give the same, "
                f"or start a new run in another --out; --branch {run} goes on from this one."
            )
        members = []
        for corpus, entry, path in zip(
            self.members, recipe.data.corpora, original.paths, strict=True
        ):
            if corpus.fingerprint != entry.fingerprint:
                folder = corpus.folder
                if not folder.version(entry.fingerprint).exists():
                    raise _other_corpus_error(run, original, path, corpus)
                if not corpus.manifest.slices:  # A sample only grows.
                    console.say(
                        f"{folder} has a newer version. This run stays on the one that it began "
                        "with."
                    )
                corpus = open_documents(folder, entry.fingerprint)
            members.append(corpus)
        return Corpora(members, self.weights)


def _other_corpus_error(
    run: Run, original: CorpusInfo, path: str, corpus: Documents
) -> CorpusmillError:
    if corpus.tokenizer.identity != original.tokenizer.identity:
        how = f"another tokenizer ({corpus.tokenizer.name}, not {original.tokenizer.name})"
    elif original.other_paths:  # A mixture's counts are not those of one corpus.
        how = "other text"
    else:
        how = f"other text ({len(corpus):,} documents, where that had {original.documents:,})"
    return CorpusmillError(
        f"The run {run} began on the corpus {path}, and the corpus {corpus.folder} has {how}. Give "
        f"that corpus, or start a new run in another --out; --init {run} takes its model along."
    )


def _split_weight(item: Any) -> tuple[Any, Any]:
    """Split "web:0.7" into a path and a weight. A path that exists is left as it is."""
    if isinstance(item, tuple | list) and len(item) == 2:
        return item[0], item[1]
    if not isinstance(item, str | os.PathLike | Corpus):
        raise CorpusmillError(f"A corpus is a folder made by `prepare`, not {item!r:.60}.")
    if isinstance(item, str) and not os.path.exists(item):
        path, _, weight = item.rpartition(":")
        has_slash = "/" in weight or "\\" in weight
        is_number = re.fullmatch(r"[-\d.]+%?", weight)
        if path and not has_slash and (is_number or not is_url(item)):
            return path, weight
    return item, None


def _parse_weight(corpus: object, given: Any) -> float:
    try:
        weight = float(str(given).removesuffix("%"))
    except ValueError:
        weight = math.nan
    if not 0 < weight < math.inf:
        raise CorpusmillError(f"The weight of {corpus} cannot be {given}. Give a number above 0.")
    return weight
