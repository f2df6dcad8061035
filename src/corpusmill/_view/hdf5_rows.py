"""A row of a ModelZoo HDF5 file. Its arrays tell the layout, since `features` can be wrong."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._rows.masking import IGNORED
from corpusmill._tokenize.texts import TokenTexts
from corpusmill._view.sequences import Sequence, Stretch, special_among, texts_in

Array = NDArray[Any]


@dataclass
class Hdf5Rows:
    texts: TokenTexts | None
    params: dict[str, Any]

    def _setting(self, section: str, key: str) -> Any:
        return (self.params.get(section) or {}).get(key)

    @property
    def eos(self) -> Any:
        return self._setting("processing", "eos_id")

    def sequences(self, arrays: dict[str, Array], source: str) -> list[Sequence]:
        data = arrays.get("data")
        if data is None or data.ndim != 2 or data.dtype.kind not in "iu":
            raise CorpusmillError(
                f"{source} has no dataset `data` of rows of ids, as ModelZoo writes it."
            )
        mode, objective = (
            str(self._setting("setup", "mode")),
            self._setting("dataset", "training_objective"),
        )
        if "labels" in arrays and len(data) in (2, 4):
            return [self._masked(data, arrays["labels"], source)]
        if len(data) == 6:
            return [
                self._causal(data[:3], source, "chosen"),
                self._causal(data[3:], source, "rejected"),
            ]
        if (
            len(data) not in (3, 5)
            or mode.startswith("embedding")
            or objective == "bert_pretraining"
        ):
            contexts: Any = (
                arrays["context_data"].swapaxes(0, 1) if "context_data" in arrays else []
            )
            titled = [("question" * bool(len(contexts)), data)]
            titled += [
                ("negative" if n else "positive", context) for n, context in enumerate(contexts)
            ]
            return [self._encoded(rows, title, source) for title, rows in titled]
        return [self._causal(data, source, "", arrays)]

    def _causal(
        self, data: Array, source: str, title: str, arrays: dict[str, Array] | None = None
    ) -> Sequence:
        ids, loss, labels = data[:3]
        if self._setting("processing", "inverted_mask") and not title:
            loss = loss == 0
        # The pad id may also be an EOS or an image, so padding is only what follows all else.
        pad = self._setting("processing", "pad_id")
        size = int(np.flatnonzero((ids != pad) | (labels != pad) | (loss != 0)).max(initial=0)) + 1
        attention, starts, images = np.arange(len(ids)) < size, [0], []
        has_spans = len(data) == 5 and "img_path" not in (arrays or {})
        if has_spans:
            starts = np.flatnonzero(data[4, :size] == 0).tolist() or [0]
        elif arrays and "img_path" in arrays:
            attention = data[3] == 0
            slots = zip(arrays["img_path"], arrays["img_data_loc"], strict=False)
            images = [
                Stretch(int(at[0]), int(at[-1]) + 1, str(path))
                for path, at in slots
                if at[0] < len(ids)
            ]
        elif self._setting("setup", "mode") == "pretraining":
            starts += (np.flatnonzero(ids[: size - 1] == self.eos) + 1).tolist()
        found = self._sequence(ids, labels, loss, attention, _pieces(starts, size, source), title)
        found.positions = data[4].tolist() if has_spans else found.positions
        found.images, found.is_shifted, found.keeps_apart = images, True, has_spans
        found.label_texts = texts_in(self.texts, found.labels, [])
        return found

    def _masked(self, data: Array, given: Array, source: str) -> Sequence:
        ids, labels = data[0], np.full(data.shape[1], IGNORED)
        if len(given) == 3:
            labels[given[1, given[2] != 0]] = given[0, given[2] != 0]
        else:
            ignored = self._setting("dataset", "ignore_index")
            labels = np.where(given[0] == ignored, IGNORED, given[0])
        size = int(np.count_nonzero(data[1]))
        starts = np.flatnonzero(data[3, :size] == 0).tolist() if len(data) == 4 else [0]
        found = self._sequence(ids, labels, labels >= 0, data[1], _pieces(starts, size, source), "")
        found.positions = data[3].tolist() if len(data) == 4 else found.positions
        found.label_texts = texts_in(self.texts, np.where(labels < 0, ids, labels).tolist(), [])
        found.is_causal = False
        return found

    def _encoded(self, data: Array, title: str, source: str) -> Sequence:
        attention = data[1] if len(data) > 1 else np.ones_like(data[0])
        pieces, none = (
            _pieces([0], int(np.count_nonzero(attention)), source),
            np.zeros_like(data[0], np.int64),
        )
        found = self._sequence(data[0], none + IGNORED, none, attention, pieces, title)
        found.is_causal = False
        return found

    def _sequence(
        self,
        ids: Array,
        labels: Array,
        loss: Array,
        attention: Array,
        pieces: list[Stretch],
        title: str,
    ) -> Sequence:
        return Sequence(
            title=title,
            ids=ids.tolist(),
            texts=texts_in(self.texts, ids.tolist(), []),
            labels=labels.tolist(),
            label_texts=[],
            loss=loss.astype(int).tolist(),
            attention=attention.astype(int).tolist(),
            positions=list(range(len(ids))),
            special=special_among(self.texts, ids.tolist(), labels.tolist()),
            pieces=pieces,
        )


def _pieces(starts: list[int], size: int, source: str) -> list[Stretch]:
    return [Stretch(a, b, source) for a, b in zip(starts, [*starts[1:], size], strict=True)]
