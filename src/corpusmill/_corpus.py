"""A corpus, its rows and their mixtures as Python programs see them.

Whatever is public on these classes is a promise, so they are thin, and the package's own code uses
the objects behind them.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import explain_os_errors
from corpusmill._base.settings import parse, show_options
from corpusmill._base.urls import Url
from corpusmill._rows.collating import stack_all
from corpusmill._rows.dataset import Row, RowDataset, ShuffledRows, checked_index
from corpusmill._rows.mixture import MixedRows, RowMixture
from corpusmill._rows.settings import ObjectiveName, Packing, RowOptions
from corpusmill._store import inventory
from corpusmill._store.documents import Documents
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.manifest import Manifest
from corpusmill._store.selected import SelectedDocuments, SelectionManifest, read_selection
from corpusmill._tokenize.spans import IMAGE

if TYPE_CHECKING:
    from corpusmill._keywords import RowsKeywords


class Corpus:
    """One version of a tokenized corpus or of a selection, as a sequence of its documents' ids.

    `corpusmill.prepare` and `corpusmill.open` return one.
    """

    def __init__(
        self,
        folder: CorpusFolder,
        manifest: Manifest | SelectionManifest,
        report: dict[str, Any] | None = None,
    ) -> None:
        self._documents = (
            Documents(folder, manifest)
            if isinstance(manifest, Manifest)
            else SelectedDocuments(folder, manifest)
        )
        self.path: Path | str = str(folder) if isinstance(folder.path, Url) else folder.path
        self.fingerprint: str = manifest.fingerprint
        self.tokens: int = self._documents.tokens
        self.vocab_size: int = self._documents.tokenizer.vocab_size
        # This is what `prepare --json` prints. It is None if the corpus was only opened.
        self.report = report

    @cached_property
    def tokenizer_path(self) -> Path:
        """A folder on this machine that `AutoTokenizer` loads."""
        return self._documents.tokenizer_folder()

    def __repr__(self) -> str:
        return f"<Corpus at {self.path}: {len(self):,} documents, {self.tokens:,} tokens>"

    def __len__(self) -> int:
        return len(self._documents)

    def __getitem__(self, index: int) -> NDArray[np.unsignedinteger[Any]]:
        return self._documents.document(checked_index(index, len(self), "document")).copy()

    def __iter__(self) -> Iterator[NDArray[np.unsignedinteger[Any]]]:
        return map(self.__getitem__, range(len(self)))

    def spans(self, index: int) -> list[dict[str, Any]]:
        """Describe each run of a document's ids.

        A run has `start`, `stop`, `name` (its field or role, if any), `trained`, `sequence` (1 in
        the rejected half of a pair) and `image` (a path or None).
        """
        documents = self._documents
        index = checked_index(index, len(self), "document")
        marks = documents.table(index, index + 1).marks_of(0)
        image_paths = iter(documents.note(index).images)
        spans, start = [], 0
        for length, name_hash, weight, flags, sequence in marks.tolist():
            spans.append(
                {
                    "start": start,
                    "stop": start + length,
                    "name": documents.names.get(name_hash, ""),
                    "trained": bool(weight),
                    "sequence": sequence,
                    "image": next(image_paths) if flags & IMAGE else None,
                }
            )
            start += length
        return spans

    @show_options(RowOptions)
    def rows(
        self,
        seq_len: int = 1024,
        objective: ObjectiveName | None = None,
        packing: Packing | None = None,
        seed: int = 0,
        **options: "Unpack[RowsKeywords]",
    ) -> "Rows":
        """Lay the documents out as rows of `seq_len` tokens. This never tokenizes anything.

        The objective and the packing are by default those that suit the corpus. The
        other options are those of `corpusmill show`, with underscores: `split="train"`.
        """
        named = {"seq_len": seq_len, "objective": objective, "packing": packing, "seed": seed}
        parsed = parse(RowOptions, {**options, **named})
        return Rows(RowDataset(self._documents, parsed.rows, parsed.per_document))


class Rows:
    """A corpus as a map-style data set, in corpus order. `Corpus.rows` returns one.

    A row holds `input_ids`, `labels` (not shifted; -100 where there is no loss), `position_ids`
    (restarting with each piece of a document) and `attention_mask` (0 on padding). With images it
    also has `image_paths`. A preference pair has the four twice: `chosen_input_ids` and so on.
    """

    def __init__(self, dataset: RowDataset) -> None:
        self._dataset = dataset
        self.vocab_size: int = dataset.vocab_size

    def __repr__(self) -> str:
        return repr(self._dataset)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Row:
        return self._dataset[index]

    def __iter__(self) -> Iterator[Row]:
        return iter(self._dataset)

    @property
    def account(self) -> dict[str, Any]:
        """Where the documents' tokens went. docs/recipes.md explains each count."""
        return self._dataset.account

    def shuffled(self, count: int | None = None, *, start: int = 0) -> ShuffledRows:
        """Return `count` rows of the training order from position `start`, by default one epoch.

        Every epoch has its own order and masks, so `start` is all that resuming needs.
        """
        return self._dataset.shuffled(count, start=start)

    def collate(self, rows: Sequence[Mapping[str, Any]], model: Any = None) -> dict[str, Any]:
        """Make a batch of tensors in which packed documents do not attend to one another.

        It suits the family and the weights' precision of `model`, which is a `transformers` model
        or its configuration. Without one, it suits GPT-2, Llama and their kin, and BERT in fp32.
        """
        return _collate(self._dataset, rows, model)


class Mixture:
    """Rows of several corpora, mixed by weight. `corpusmill.mix` returns one.

    A weight is a share of the tokens, padding aside. Each corpus goes through its own epochs.
    """

    def __init__(self, weights: Mapping[Rows, float]) -> None:
        parts = [rows._dataset for rows in weights]  # noqa: SLF001
        self._mixture = RowMixture(parts, list(weights.values()))

    def __repr__(self) -> str:
        return repr(self._mixture)

    def __len__(self) -> int:
        """Count the rows of all the corpora together."""
        return len(self._mixture)

    def shuffled(self, count: int | None = None, *, start: int = 0) -> MixedRows:
        """Return the training order from position `start`, which is all that resuming needs."""
        return self._mixture.shuffled(count, start=start)

    def collate(self, rows: Sequence[Mapping[str, Any]], model: Any = None) -> dict[str, Any]:
        """Make a batch of tensors, as `Rows.collate` does."""
        return _collate(self._mixture.parts[0], rows, model)


def _collate(dataset: RowDataset, rows: Sequence[Mapping[str, Any]], model: Any) -> dict[str, Any]:
    if model is None or "input_ids" not in rows[0]:  # Pairs are for a trainer that knows them.
        return dataset.collate(rows)
    batch = stack_all(rows)
    from corpusmill._model.batches import inputs_for

    images = {"image_paths": batch["image_paths"]} if "image_paths" in batch else {}
    return inputs_for(model, batch, is_masked=dataset.masker is not None) | images


def documents_of(corpus: Corpus) -> Documents:
    """Return the store behind a corpus, for the package's own use."""
    return corpus._documents  # noqa: SLF001


def open_corpus(folder: CorpusFolder, fingerprint: str | None = None) -> Corpus:
    """Open the current version or the one with this fingerprint, and note the use."""
    with explain_os_errors(folder):
        is_selection = folder.is_selection
        manifest = read_selection(folder, fingerprint) if is_selection else folder.read(fingerprint)
        corpus = Corpus(folder, manifest)
    inventory.remember(documents_of(corpus).corpus_folder)
    return corpus


def open_documents(folder: CorpusFolder, fingerprint: str | None = None) -> Documents:
    return documents_of(open_corpus(folder, fingerprint))
