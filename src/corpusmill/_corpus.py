"""A corpus as Python programs see it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import plain_os_errors
from corpusmill._base.settings import build
from corpusmill._rows.rows import Rows, checked_index
from corpusmill._rows.settings import Objective, Packing, RowSettings, Split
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
        self.path: Path = folder.path
        self.fingerprint: str = manifest.fingerprint
        self.tokens: int = self._documents.tokens
        self.vocab_size: int = manifest.tokenizer.vocab_size
        self.tokenizer_path: Path = folder.tokenizer(manifest.tokenizer)
        self.report = report  # what `prepare --json` prints; None if the corpus was only opened

    def __repr__(self) -> str:
        return f"<Corpus at {self.path}: {len(self):,} documents, {self.tokens:,} tokens>"

    def __len__(self) -> int:
        return len(self._documents)

    def __getitem__(self, index: int) -> NDArray[np.unsignedinteger[Any]]:
        return self._documents.document(checked_index(index, len(self), "document")).copy()

    def __iter__(self) -> Iterator[NDArray[np.unsignedinteger[Any]]]:
        return map(self.__getitem__, range(len(self)))

    def rows(
        self,
        seq_len: int = 1024,
        objective: Objective = "causal",
        packing: Packing = "concat",
        seed: int = 0,
        *,
        split: Split = "all",
        validation_fraction: float = 0.01,
        mask_probability: float = 0.15,
        whole_word: bool = False,
        gap: int = 0,
    ) -> Rows:
        """Lay the documents out as rows of `seq_len` tokens. This never tokenizes anything."""
        options = {
            "seq_len": seq_len,
            "objective": objective,
            "packing": packing,
            "seed": seed,
            "split": split or "all",
            "validation_fraction": validation_fraction,
            "mask_probability": mask_probability,
            "whole_word": whole_word,
            "gap": gap,
        }
        return Rows(self._documents, build(RowSettings, options))


def open_corpus(folder: Folder, fingerprint: str | None = None) -> Corpus:
    with plain_os_errors(folder):
        corpus = Corpus(folder, folder.read(fingerprint))
    registry.remember(folder)
    return corpus
