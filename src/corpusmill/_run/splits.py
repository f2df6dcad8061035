"""The documents that a run trains on, which are those that it does not hold out."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from corpusmill._base.errors import CorpusmillError
from corpusmill._rows.subset import Share, Subset
from corpusmill._run.folder import parent_of
from corpusmill._run.pretrained import RunModel, open_run
from corpusmill._store.documents import Documents
from corpusmill._store.table import DocumentTable

_TABLE_SIZE = 1 << 16


class TrainingSplit(NamedTuple):
    """The part of a corpus that a run trains on."""

    corpus: Documents
    subset: Subset

    def tables(self) -> Iterator[DocumentTable]:
        tables = self.corpus.tables(_TABLE_SIZE)
        return (self.subset.in_split(table, self.corpus) for table in tables)


def lineage(model: RunModel) -> list[RunModel]:
    """Return a run, and the runs that it began from, as far as those still open."""
    runs = {model.run.path: model}
    with suppress(CorpusmillError):
        while (parent := parent_of(model.recipe)) and parent not in runs:
            model = runs[parent] = open_run(str(parent))
    return list(runs.values())


def training_splits(model: RunModel) -> list[TrainingSplit]:
    """Return those of its lineage, as far as their corpora still open."""
    splits = _own_splits(model)
    with suppress(CorpusmillError):
        for earlier in lineage(model)[1:]:
            splits += _own_splits(earlier)
    return splits


def _own_splits(model: RunModel) -> list[TrainingSplit]:
    by_prompt = model.recipe.data.per_document.split_by == "prompt"
    subset = Subset((Share(model.recipe.validation.fraction, 1),), by_prompt=by_prompt)
    return [TrainingSplit(corpus, subset) for corpus in model.run.open_versions(model.state)]
