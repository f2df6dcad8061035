"""A corpus as Python programs see it."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import plain_os_errors
from corpusmill._base.settings import refuse_unknown
from corpusmill._base.urls import Url
from corpusmill._encode.spans import IMAGE
from corpusmill._rows.rows import Rows, checked_index
from corpusmill._rows.settings import ROW_SETTINGS, Objective, Packing
from corpusmill._store import registry
from corpusmill._store.documents import Documents
from corpusmill._store.folder import Folder
from corpusmill._store.manifest import Manifest


class Corpus:
    """One version of a tokenized corpus: its documents' ids. Made by `prepare` or `open`."""

    def __init__(
        self, folder: Folder, manifest: Manifest, report: dict[str, Any] | None = None
    ) -> None:
        self._documents = Documents(folder, manifest)
        self.path: Path | str = str(folder) if isinstance(folder.path, Url) else folder.path
        self.fingerprint: str = manifest.fingerprint
        self.tokens: int = self._documents.tokens
        self.vocab_size: int = manifest.tokenizer.vocab_size
        self.report = report  # what `prepare --json` prints; None if the corpus was only opened

    @cached_property
    def tokenizer_path(self) -> Path:
        """A folder on this machine that `AutoTokenizer` loads."""
        return self._documents.folder.local_tokenizer(self._documents.tokenizer)

    def __repr__(self) -> str:
        return f"<Corpus at {self.path}: {len(self):,} documents, {self.tokens:,} tokens>"

    def __len__(self) -> int:
        return len(self._documents)

    def __getitem__(self, index: int) -> NDArray[np.unsignedinteger[Any]]:
        return self._documents.document(checked_index(index, len(self), "document")).copy()

    def __iter__(self) -> Iterator[NDArray[np.unsignedinteger[Any]]]:
        return map(self.__getitem__, range(len(self)))

    def spans(self, index: int) -> list[dict[str, Any]]:
        """A document's runs of ids: `start`, `stop`, `name` (a field or role, if any), `trained`,
        `sequence` (1 in a pair's rejected half) and `image` (a path or None).
        """
        documents, index = self._documents, checked_index(index, len(self), "document")
        images, spans, at = iter(documents.note(index).images), [], 0
        for length, name, weight, flags, sequence in (
            documents.table(index, index + 1).marks_of(0).tolist()
        ):
            span = {"start": at, "stop": (at := at + length), "name": documents.names.get(name, "")}
            image = next(images) if flags & IMAGE else None
            spans.append(span | {"trained": bool(weight), "sequence": sequence, "image": image})
        return spans

    def rows(
        self,
        seq_len: int = 1024,
        objective: Objective = "causal",
        packing: Packing = "concat",
        seed: int = 0,
        **options: Any,
    ) -> Rows:
        """Lay the documents out as rows of `seq_len` tokens. This never tokenizes anything.

        The other options are those of `corpusmill show`, with underscores: `split="train"`.
        """
        refuse_unknown(options, *ROW_SETTINGS)
        options |= {"seq_len": seq_len, "objective": objective, "packing": packing, "seed": seed}
        return Rows(self._documents, options)


def open_corpus(folder: Folder, fingerprint: str | None = None) -> Corpus:
    with plain_os_errors(folder):
        corpus = Corpus(folder, folder.read(fingerprint))
    registry.remember(folder)
    return corpus
