"""The forms of rows that only a ModelZoo configuration asks for."""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path
from corpusmill._base.hashing import draws
from corpusmill._export.outputs import Counts
from corpusmill._export.samples import (
    BaseFormat,
    MaskedFormat,
    PairFormat,
    Sample,
    SampleFormat,
    ShiftedFormat,
)
from corpusmill._modelzoo.shape.generators import arrays_of
from corpusmill._rows.source import PackedRow
from corpusmill._store.documents import Documents


@dataclass(frozen=True)
class Masking:
    """A fixed share of a row's tokens, rounded down."""

    share: float
    mask: int
    spared: tuple[int, ...]
    excluded: tuple[int, ...]  # never a random replacement
    vocab_size: int

    def __call__(self, laid: PackedRow, *key: object) -> NDArray[np.int64]:
        ids, labels = laid.ids, np.full(len(laid.ids), -1)
        places = np.flatnonzero(~np.isin(ids[: laid.size], self.spared))
        rank, action, other = draws(3 * len(places), "mask", *key).reshape(3, -1)
        which = np.argsort(rank, kind="stable")[: int(self.share * len(places))]
        chosen, tenth = places[which], action[which] % 10
        random = (other[which] % np.uint64(self.vocab_size - len(self.excluded))).astype(np.int64)
        for id in self.excluded:
            random += random >= id
        labels[chosen] = ids[chosen]
        ids[chosen] = np.select([tenth < 8, tenth == 8], [self.mask, random], ids[chosen])
        return labels


@dataclass(frozen=True)
class Encoded(BaseFormat):
    """For BERT and embedding models: ids as they are, with their attention and token types."""

    documents: Documents = field(repr=False, compare=False)
    has_id: bool = False

    @property
    def features(self) -> list[str]:
        return ["input_ids", "attention_mask", "token_type_ids"]

    def __call__(self, rows: list[PackedRow], counts: Counts, *key: object) -> Sample:
        arrays = [self.blank(0, 0, int(number > 1)) for number in range(len(rows))]
        for data, laid in zip(arrays, rows, strict=True):
            data[0], data[1, : laid.size] = laid.ids, 1
            self.count(counts, data[0], laid.size)
        sample: Sample = {"data": arrays[0]}
        if self.has_id:
            sample["id"] = np.array([self.documents.note(rows[0].pieces[0].document).id], np.int32)
        return sample | ({"context_data": np.stack(arrays[1:], axis=1)} if arrays[1:] else {})


def texts_each(documents: Documents) -> int:
    """How many every document holds. An array has room for one number of contexts only."""
    first = 0
    for table in documents.tables(1 << 16):
        first = first or int(table.mark_counts[0])
        for index in np.flatnonzero(table.mark_counts != first)[:1]:
            file, unit, number = documents.source(int(table.numbers[index]))
            raise CorpusmillError(
                f"{display_path(file)}, {unit} {number}: the record has "
                f"{table.mark_counts[index] - 1} "
                f"contexts, and the first has {first - 1}. Have the hook give each the same number."
            )
    return first


@dataclass
class Generated:
    """A token generator's own arrays. The layout has one position for each of its rows."""

    documents: Documents = field(repr=False)
    features: list[str]

    def __call__(self, rows: list[PackedRow], counts: Counts, *key: object) -> Sample:
        start, arrays, own = _stored(self.documents, rows[0].pieces[0].document)
        row = int(rows[0].places[0]) - start
        counts.update({} if row else own)
        return {name: values[row, ...] for name, values in arrays.items()}


@lru_cache(16)
def _stored(documents: Documents, number: int) -> tuple[int, Sample, dict[str, int]]:
    note = documents.note(number)
    return int(documents.table(number, number + 1).starts[0]), arrays_of(note), note.counts


def form_key(form: SampleFormat) -> str:
    """The form's part of the key in an output folder's journal.

    Version 0.1 used the form's `repr`, so the names in these strings are frozen: they stay as they
    are when a class or a field is renamed. Add a new field only when it is not at its default.
    """
    if isinstance(form, Generated):
        return f"Generated(features={list(form.features)})"
    assert isinstance(form, BaseFormat)
    base = f"length={form.length}, pad={form.pad}, eos={form.eos}"
    match form:
        case ShiftedFormat():
            return (
                f"Shifted({base}, head={form.head}, has_spans={form.has_spans}, "
                f"is_inverted={form.is_inverted}, short_chance={form.short_chance}, "
                f"images={form.images}, patches={form.patches}, "
                f"keeps_placeholder={form.keeps_placeholder})"
            )
        case MaskedFormat(masking=Masking() as masking):
            return (
                f"Masked({base}, masking=Masking(share={masking.share}, mask={masking.mask}, "
                f"spared={tuple(masking.spared)}, excluded={tuple(masking.excluded)}, "
                f"vocab_size={masking.vocab_size}), mask={form.mask}, ignored={form.ignored}, "
                f"gathered_share={form.gathered_share}, has_spans={form.has_spans})"
            )
        case PairFormat():
            return f"Paired({base})"
        case Encoded():
            return f"Encoded({base}, has_id={form.has_id})"
    raise AssertionError(f"{form} has no key.")
