"""The sample formats that only a ModelZoo configuration asks for."""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.hashing import draws
from corpusmill._export.outputs import Counts
from corpusmill._export.samples import (
    BaseFormat,
    Sample,
)
from corpusmill._integrations.modelzoo.generators import stored_arrays
from corpusmill._rows.source import PackedRow
from corpusmill._store.documents import Documents


@dataclass(frozen=True)
class FixedFractionMasking:
    """ModelZoo's MLM masking, which predicts a fixed fraction of a row's tokens, rounded down.

    Of those, 80% become the mask token, 10% become a random token, and 10% stay as they are.
    """

    fraction: float
    mask_id: int
    unmaskable_ids: tuple[int, ...]
    excluded_ids: tuple[int, ...]  # They are sorted, and are never the random token.
    vocab_size: int

    def __call__(self, row: PackedRow, *key: object) -> NDArray[np.int64]:
        ids = row.ids
        candidates = np.flatnonzero(~np.isin(ids[: row.size], self.unmaskable_ids))
        priorities, actions, replacements = draws(3 * len(candidates), "mask", *key).reshape(3, -1)
        picks = np.argsort(priorities, kind="stable")[: int(self.fraction * len(candidates))]
        targets, tenths = candidates[picks], actions[picks] % 10

        # Each random id is drawn from a shorter range, and then steps over the excluded ids.
        allowed = np.uint64(self.vocab_size - len(self.excluded_ids))
        random_ids = (replacements[picks] % allowed).astype(np.int64)
        for excluded in self.excluded_ids:
            random_ids += random_ids >= excluded

        labels = np.full(len(ids), -1)
        labels[targets] = ids[targets]
        ids[targets] = np.select(
            [tenths < 8, tenths == 8], [self.mask_id, random_ids], ids[targets]
        )
        return labels


@dataclass(frozen=True)
class EncoderFormat(BaseFormat):
    """A sample without labels, for BERT and embedding models: ids, attention and token types.

    For embedding training, the first row is the question, the second is the positive context, and
    the rest are negative contexts, whose token type is 1.
    """

    documents: Documents = field(repr=False, compare=False)
    has_id: bool = False

    @property
    def features(self) -> list[str]:
        return ["input_ids", "attention_mask", "token_type_ids"]

    def __call__(self, rows: list[PackedRow], counts: Counts, *key: object) -> Sample:
        arrays = []
        for number, row in enumerate(rows):
            data = self.new_data(0, 0, 1 if number > 1 else 0)
            data[0] = row.ids
            data[1, : row.size] = 1
            self.count_tokens(counts, data[0], row.size)
            arrays.append(data)
        sample: Sample = {"data": arrays[0]}
        if self.has_id:
            sample["id"] = np.array([self.documents.note(rows[0].pieces[0].document).id], np.int32)
        if len(arrays) > 1:
            sample["context_data"] = np.stack(arrays[1:], axis=1)
        return sample


@dataclass
class GeneratedFormat:
    """A token generator's stored arrays. Each row holds one dummy token, which picks a sample."""

    documents: Documents = field(repr=False, compare=False)
    features: list[str]

    def __call__(self, rows: list[PackedRow], counts: Counts, *key: object) -> Sample:
        start, arrays, record_counts = _generator_result(self.documents, rows[0].pieces[0].document)
        index = int(rows[0].places[0]) - start
        if index == 0:  # A record's counters are added once, with its first sample.
            counts.update(record_counts)
        return {name: values[index, ...] for name, values in arrays.items()}


@lru_cache(16)
def _generator_result(documents: Documents, number: int) -> tuple[int, Sample, dict[str, int]]:
    """Return where a document starts among the corpus's tokens, its arrays and its counters."""
    note = documents.note(number)
    return int(documents.table(number, number + 1).starts[0]), stored_arrays(note), note.counts
