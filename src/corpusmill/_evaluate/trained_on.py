"""What a run has trained on, and how much of that overlaps the files that it is scored on."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.executor import LocalExecutor
from corpusmill._base.ownership import find_run
from corpusmill._corpus import open_documents
from corpusmill._curate.attributes import Attributes, fitting_workers
from corpusmill._curate.choices import TEST_SETS
from corpusmill._curate.measures.overlap import Overlaps, TestSet
from corpusmill._curate.settings import CurateSettings
from corpusmill._prepare.settings import JobSettings
from corpusmill._rows.subset import Share, Subset
from corpusmill._run.folder import parent_of
from corpusmill._run.pretrained import Pretrained, RunModel, open_run
from corpusmill._store.documents import Documents
from corpusmill._store.selected import SelectedDocuments
from corpusmill._store.table import DocumentTable

_TABLE_SIZE = 1 << 16


class TrainingSplit(NamedTuple):
    """The part of a corpus that a run trains on."""

    corpus: Documents
    subset: Subset

    def tables(self) -> Iterator[DocumentTable]:
        tables = self.corpus.tables(_TABLE_SIZE)
        return (self.subset.in_split(table, self.corpus) for table in tables)


def run_behind(model: Pretrained) -> RunModel | None:
    """Return the run of a model, also of one that was named by the run's folder model/."""
    if isinstance(model, RunModel):
        return model
    path = Path(model.name).expanduser().absolute()
    with suppress(CorpusmillError):
        if path.name == "model" and find_run(str(path.parent)):
            return open_run(str(path.parent))
    return None


def corpora_of(model: RunModel) -> list[Documents]:
    """Open the versions that a run began on."""
    return [
        open_documents(model.run.corpus_folder(path, entry.fingerprint), entry.fingerprint)
        for path, entry in zip(model.corpus.paths, model.recipe.data.corpora, strict=True)
    ]


def training_splits(model: RunModel) -> list[TrainingSplit]:
    """Return those of a run, and of the runs that it began from, as far as those still open."""
    splits, seen = _own_splits(model), {model.run.path}
    with suppress(CorpusmillError):
        while (parent := parent_of(model.recipe)) and parent not in seen:
            seen.add(parent)
            model = open_run(str(parent))
            splits += _own_splits(model)
    return splits


def _own_splits(model: RunModel) -> list[TrainingSplit]:
    by_prompt = model.recipe.data.per_document.split_by == "prompt"
    subset = Subset((Share(model.recipe.validation.fraction, 1),), by_prompt=by_prompt)
    return [TrainingSplit(corpus, subset) for corpus in corpora_of(model)]


def count_overlaps(
    splits: Sequence[TrainingSplit], sets: Sequence[TestSet], console: Console
) -> list[int]:
    """Count, for each test set, the training documents that overlap it."""
    counts = [0] * len(sets)
    for split in splits:
        corpus = split.corpus
        request = corpus.selection.request if isinstance(corpus, SelectedDocuments) else None
        excluded = request.keys.get(TEST_SETS, ()) if request else ()
        attributes = Attributes(Documents(corpus.corpus_folder, corpus.manifest))
        measures = {
            number: Overlaps([test], CurateSettings().exclude_words, attributes)
            for number, test in enumerate(sets)
            if test.key not in excluded
        }
        workers = fitting_workers(
            attributes, JobSettings(), 2 * sum(measure.memory for measure in measures.values())
        )
        attributes.measure(list(measures.values()), LocalExecutor(), workers, console)
        for number, measure in measures.items():
            overlaps = attributes.column(measure, "text") > 0
            if overlaps.any():
                if isinstance(corpus, SelectedDocuments):
                    overlaps = overlaps[corpus.originals(0, len(corpus))]
                counts[number] += sum(int(overlaps[t.numbers].sum()) for t in split.tables())
    return counts
