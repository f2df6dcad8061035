"""Interpreting one row of a ModelZoo HDF5 file as sequences that the page can draw.

The arrays decide how, since `features` in data_params.json can be wrong. By the number of features
in `data`, a row is:

    2 or 4, beside `labels`   masked; the last two of four are those of VSL
    6                         a preference pair
    3                         causal, unless the mode is one of BERT's or an embedding's
    5                         causal, with the features of VSL or, beside `img_path`, of images
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import offsets
from corpusmill._base.errors import CorpusmillError
from corpusmill._rows.masking import IGNORED
from corpusmill._store.table import Bools
from corpusmill._tokenize.texts import TokenTexts
from corpusmill._view.search import Stretch
from corpusmill._view.sequences import NamedRange, TokenSequence, decode_tokens, special_ids_in

Array = NDArray[Any]


@dataclass
class RowDecoder:
    """Decodes the rows of one folder, given its tokenizer and its data_params.json."""

    texts: TokenTexts | None
    params: dict[str, Any]

    def setting(self, section: str, key: str) -> Any:
        return (self.params.get(section) or {}).get(key)

    @property
    def eos_id(self) -> Any:
        return self.setting("processing", "eos_id")

    @property
    def pad_id(self) -> Any:
        return self.setting("processing", "pad_id")

    def is_causal(self, features: int) -> bool:
        """Tell whether `data` has one sequence, and the next tokens as its labels."""
        is_embedding = str(self.setting("setup", "mode")).startswith("embedding")
        is_bert = self.setting("dataset", "training_objective") == "bert_pretraining"
        return features in (3, 5) and not is_embedding and not is_bert

    def masked_labels(self, stored: Array, seq_len: int) -> Array:
        """Return a masked row's label for each position, given its entry in `labels`."""
        if len(stored) != 3:
            return np.where(
                stored[0] == self.setting("dataset", "ignore_index"), IGNORED, stored[0]
            )
        values, positions, weights = stored  # `mlm_with_gather` lists them with their positions.
        labels = np.full(seq_len, IGNORED)
        labels[positions[weights != 0]] = values[weights != 0]
        return labels

    def sequences(self, arrays: dict[str, Array], source: str) -> list[TokenSequence]:
        """Decode a row, given its entry in each dataset. `source` names the file and the row."""
        data = arrays.get("data")
        if data is None or data.ndim != 2 or data.dtype.kind not in "iu":
            raise CorpusmillError(
                f"{source} has no dataset `data` of rows of ids, as ModelZoo writes it."
            )
        if "labels" in arrays and len(data) in (2, 4):
            return [self._masked(data, arrays["labels"], source)]
        if len(data) == 6:
            return [
                self._causal({"data": data[:3]}, source, "chosen"),
                self._causal({"data": data[3:]}, source, "rejected"),
            ]
        if self.is_causal(len(data)):
            return [self._causal(arrays, source)]
        contexts = list(arrays["context_data"].swapaxes(0, 1)) if "context_data" in arrays else []
        sequences = [self._unlabelled(data, source, "question" if contexts else "")]
        for number, context in enumerate(contexts):
            sequences.append(
                self._unlabelled(context, source, "negative" if number else "positive")
            )
        return sequences

    def _causal(self, arrays: dict[str, Array], source: str, side: str = "") -> TokenSequence:
        data = arrays["data"]
        ids, loss, labels = data[:3]
        if self.setting("processing", "inverted_mask") and not side:  # DPO ignores this key.
            loss = loss == 0
        # The pad id may also be an EOS or an image, so padding is only what follows all else.
        pad = self.pad_id
        size = int(np.flatnonzero((ids != pad) | (labels != pad) | (loss != 0)).max(initial=0)) + 1
        attention = np.arange(len(ids)) < size
        starts, images = [0], []
        is_vsl = len(data) == 5 and "img_path" not in arrays
        if is_vsl:
            starts = np.flatnonzero(data[4, :size] == 0).tolist() or [0]
        elif "img_path" in arrays:
            attention = data[3] == 0
            for path, positions in zip(arrays["img_path"], arrays["img_data_loc"], strict=False):
                if positions[0] < len(ids):  # An unused slot holds the row's length.
                    images.append(NamedRange(int(positions[0]), int(positions[-1]) + 1, str(path)))
        elif self.setting("setup", "mode") == "pretraining":
            starts += (np.flatnonzero(ids[: size - 1] == self.eos_id) + 1).tolist()
        sequence = self._sequence(ids, labels, loss, attention, _pieces(starts, size, source))
        sequence.title = side
        sequence.label_texts = decode_tokens(self.texts, sequence.labels, [])
        sequence.images = images
        sequence.is_shifted = True
        sequence.keeps_apart = is_vsl
        if is_vsl:
            sequence.positions = data[4].tolist()
        return sequence

    def _masked(self, data: Array, stored_labels: Array, source: str) -> TokenSequence:
        ids, attention = data[:2]
        labels = self.masked_labels(stored_labels, len(ids))
        size = int(np.count_nonzero(attention))
        is_vsl = len(data) == 4
        starts = np.flatnonzero(data[3, :size] == 0).tolist() if is_vsl else [0]
        sequence = self._sequence(
            ids, labels, labels >= 0, attention, _pieces(starts, size, source)
        )
        original_ids = np.where(labels < 0, ids, labels).tolist()
        sequence.label_texts = decode_tokens(self.texts, original_ids, [])
        sequence.is_causal = False
        if is_vsl:
            sequence.positions = data[3].tolist()
        return sequence

    def _unlabelled(self, data: Array, source: str, title: str) -> TokenSequence:
        ids = data[0]
        attention = data[1] if len(data) > 1 else np.ones_like(ids)
        pieces = _pieces([0], int(np.count_nonzero(attention)), source)
        labels, loss = np.full(ids.shape, IGNORED), np.zeros(ids.shape)
        sequence = self._sequence(ids, labels, loss, attention, pieces)
        sequence.title = title
        sequence.is_causal = False
        return sequence

    def _sequence(
        self, ids: Array, labels: Array, loss: Array, attention: Array, pieces: list[NamedRange]
    ) -> TokenSequence:
        return TokenSequence(
            ids=ids.tolist(),
            texts=decode_tokens(self.texts, ids.tolist(), []),
            labels=labels.tolist(),
            label_texts=[],
            loss=loss.astype(int).tolist(),
            attention=attention.astype(int).tolist(),
            positions=list(range(len(ids))),
            special=special_ids_in(self.texts, ids.tolist(), labels.tolist()),
            pieces=pieces,
        )


def _pieces(starts: list[int], size: int, source: str) -> list[NamedRange]:
    stops = [*starts[1:], size]
    return [NamedRange(start, stop, source) for start, stop in zip(starts, stops, strict=True)]


class RowTexts(NamedTuple):
    """Some rows as the search reads them: side by side, with masks undone and without frames.

    Each position has two columns, for its input and its label. A shifted label is text only where
    it is not the next input, as at a row's end.
    """

    ids: Array
    is_text: Bools
    side_starts: list[int]  # Each sequence starts in this column.

    def place(self, start: int, stop: int) -> dict[str, float]:
        """Tell where some of the first row's tokens of text are drawn. 7.5 is the label of 7."""
        columns = np.flatnonzero(self.is_text[0])
        first, last = columns[np.minimum([start, stop - 1], len(columns) - 1)].tolist()
        side = sum(column <= first for column in self.side_starts) - 1
        column = self.side_starts[side]
        return {"side": side, "token": (first - column) / 2, "until": (last - column) / 2}


def read_rows(file: Any, rows: slice, decoder: RowDecoder) -> RowTexts:
    data = file["data"][rows]
    if "labels" in file and data.shape[1] in (2, 4):
        labels = np.array([decoder.masked_labels(x, data.shape[-1]) for x in file["labels"][rows]])
        ids = np.where(labels >= 0, labels, data[:, 0])
        assert decoder.texts
        is_text = (data[:, 1] != 0) & ~np.isin(ids, decoder.texts.info.markers)
        sides = [_columns(np.where(is_text, ids, -1))]
    elif data.shape[1] == 6:
        sides = [_shifted(data[:, :3], decoder.pad_id), _shifted(data[:, 3:], decoder.pad_id)]
    elif "context_data" in file:
        contexts = file["context_data"][rows][:, 0].swapaxes(0, 1)
        sides = list(map(_columns, [data[:, 0], *contexts]))
    elif decoder.is_causal(data.shape[1]):
        sides = [_shifted(data, decoder.pad_id, decoder.setting("processing", "inverted_mask"))]
    else:
        sides = [_columns(data[:, 0])]
    ids = np.concatenate(sides, axis=1)
    return RowTexts(ids, ids >= 0, [0, *accumulate(side.shape[1] for side in sides[:-1])])


def _shifted(data: Array, pad: Any, is_inverted: bool = False) -> Array:
    ids, loss, labels = data.swapaxes(0, 1)[:3]
    is_own = (labels != np.roll(ids, -1, axis=1)) & ((loss != 0) != bool(is_inverted))
    is_own[:, -1] = labels[:, -1] != pad
    return _columns(ids, labels, is_own)


def _columns(ids: Array, labels: Array | int = -1, is_own: Bools | bool = False) -> Array:
    """Put each label after its input, and -1 in place of one that is no text of its own."""
    columns = np.empty((len(ids), 2 * ids.shape[1]), np.int32)
    columns[:, ::2], columns[:, 1::2] = ids, np.where(is_own, labels, np.int32(-1))
    return columns


def joined(rows: RowTexts, following: RowTexts | None) -> Stretch:
    """Put the rows end to end, since a packed text and its match may run on into the next."""
    parts = [rows, following] if following else [rows]
    first_ids = np.concatenate([part.ids[:, 0] for part in parts])
    next_ids = np.split(np.append(first_ids[1:], -1), [len(rows.ids)])
    for part, next_id in zip(parts, next_ids, strict=False):
        # Some writers start the next row with the last label, and others after it.
        part.is_text[:, -1] &= part.ids[:, -1] != next_id
    stream = np.concatenate([part.ids[part.is_text] for part in parts])
    return Stretch(stream, offsets(rows.is_text.sum(axis=1)), runs_on=True)
