"""Laid rows as the arrays that Cerebras's trainers read. docs/cerebras.md lists the layouts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.hashing import draws
from corpusmill._export.outputs import Counts
from corpusmill._rows.source import PackedRow
from corpusmill._tokenize.spans import IMAGE, UNATTENDED

Sample = dict[str, NDArray[Any]]
_SPANS = ["attention_span", "position_ids"]


class SampleFormat(Protocol):
    @property
    def features(self) -> list[str]: ...

    def __call__(self, rows: list[PackedRow], counts: Counts, *key: object) -> Sample: ...


@dataclass(frozen=True)
class BaseFormat:
    length: int
    pad: int
    eos: int | None

    def blank(self, *fills: int) -> NDArray[np.int32]:
        return np.repeat(np.array(fills, np.int32)[:, None], self.length, axis=1)

    def count(
        self, counts: Counts, inputs: NDArray[Any], trained: int, masked: int | None = None
    ) -> None:
        pads = int(np.count_nonzero(inputs == self.pad))
        ends = 0 if self.eos in (None, self.pad) else int(np.count_nonzero(inputs == self.eos))
        counts["num_pad_tokens"] += pads
        counts["non_pad_tokens"] += inputs.size - pads - ends
        counts["loss_valid_tokens"] += int(trained)
        counts["num_masked_tokens"] += int(inputs.size - trained if masked is None else masked)


def _fill_spans(rows: NDArray[np.int32], laid: PackedRow, size: int, counts: Counts) -> None:
    for _, start, stop, _ in laid.pieces:
        steps = np.arange(min(stop, size) - start)
        rows[:, start : start + len(steps)] = steps[::-1], steps
    counts["num_sequences_before_packing"] += len(laid.pieces)


@dataclass(frozen=True)
class ShiftedFormat(BaseFormat):
    """A causal row: from up to `length` + 1 tokens, the inputs, labels and labels' weights."""

    head: int = 0  # tokens that the layout puts before a document
    has_spans: bool = False
    is_inverted: bool = False
    short_chance: float = 0.0
    images: int = 0  # slots in a row
    patches: int = 1
    keeps_placeholder: bool = False

    @property
    def features(self) -> list[str]:
        if self.images:
            return [
                "text_input_ids",
                "loss_mask",
                "labels",
                "key_padding_mask",
                "token_modality_idx",
            ]
        return ["input_ids", "attention_mask", "labels", *_SPANS * self.has_spans]

    def __call__(self, rows: list[PackedRow], counts: Counts, *key: object) -> Sample:
        laid = rows[0]
        ids, weights, size = laid.ids, laid.weights, self._size(laid, counts, key) - 1
        for _, start, stop, _ in laid.pieces[1:] if self.head else ():
            if laid.places[start] < 0:  # a BOS counts as the text that it opens
                weights[start : start + self.head] = (
                    weights[start + self.head] if start + self.head < stop else 1
                )
        for _, start, stop, _ in () if self.keeps_placeholder else laid.images:
            ids[start:stop] = self.pad
        data = self.blank(self.pad, 0, self.pad, *[0, 0] * (self.has_spans or self.images > 0))
        data[0, :size], data[2, :size] = ids[:size], ids[1 : size + 1]
        data[1, :size] = weights[1 : size + 1]
        if self.is_inverted:
            data[1] = data[1] == 0
        self.count(counts, data[0], int(data[1].sum()))
        if self.has_spans:
            _fill_spans(data[3:], laid, size, counts)
        return {"data": data} | (self._images(data, laid, size) if self.images else {})

    def _size(self, laid: PackedRow, counts: Counts, key: tuple[object, ...]) -> int:
        if self.short_chance:
            chance, length = draws(2, "short", *key).tolist()
            if chance < self.short_chance * 2**64:
                size = min(2 + length % max(self.length - 2, 1), laid.size)
                counts["tokens_cut_by_short_seq_prob"] += laid.size - size
                return int(size)
        return laid.size

    def _images(self, data: NDArray[np.int32], laid: PackedRow, size: int) -> Sample:
        flags = laid.marked("flags")[:size]
        data[3], data[4, :size] = 1, flags & IMAGE > 0
        data[3, :size] = flags & UNATTENDED > 0
        places = np.full((self.images, self.patches), self.length, np.int32)
        paths = np.full(self.images, "None", object)
        for slot, image in enumerate(laid.images):
            places[slot], paths[slot] = np.arange(image.start, image.stop), image.path
        return {"img_path": paths, "has_img": np.array([bool(laid.images)]), "img_data_loc": places}


Masking = Callable[..., NDArray[np.int64]]  # masks a laid row in place, and gives its labels


@dataclass(frozen=True)
class MaskedFormat(BaseFormat):
    masking: Masking
    mask: int
    ignored: int = -100
    gathered_share: float = 0.0
    has_spans: bool = False

    @property
    def features(self) -> list[str]:
        gathered = ["masked_lm_positions", "masked_lm_mask"] * bool(self.gathered_share)
        return ["input_ids", "attention_mask", *_SPANS * self.has_spans, "labels", *gathered]

    def __call__(self, rows: list[PackedRow], counts: Counts, *key: object) -> Sample:
        laid = rows[0]
        labels = self.masking(laid, *key)
        data, chosen = self.blank(0, 0, *[0, 0] * self.has_spans), np.flatnonzero(labels >= 0)
        data[0], data[1, : laid.size] = laid.ids, 1
        if self.has_spans:
            _fill_spans(data[2:], laid, laid.size, counts)
        self.count(counts, data[0], len(chosen), int(np.count_nonzero(laid.ids == self.mask)))
        if not self.gathered_share:
            return {
                "data": data,
                "labels": np.where(labels < 0, self.ignored, labels)[None].astype(np.int32),
            }
        slots = np.zeros((3, math.ceil(self.gathered_share * self.length)), np.int32)
        slots[0] = self.ignored
        slots[:, : len(chosen)] = labels[chosen], chosen, np.ones(len(chosen))
        return {"data": data, "labels": slots}


@dataclass(frozen=True)
class PairFormat(BaseFormat):
    @property
    def features(self) -> list[str]:
        names = ("input_ids", "attention_mask", "labels")
        return [f"{side}_{name}" for side in ("chosen", "rejected") for name in names]

    def __call__(self, rows: list[PackedRow], counts: Counts, *key: object) -> Sample:
        data = self.blank(*[self.pad, 0, self.pad] * 2)
        for (ids, mask, labels), laid in zip((data[:3], data[3:]), rows, strict=True):
            ids[:], mask[:-1] = laid.ids, laid.weights[1:] != 0
            labels[:-1] = np.where(mask[:-1], laid.ids[1:], self.pad)
            self.count(counts, ids, int(mask.sum()))
        return {"data": data}


def sum_up(counts: Counts, length: int, features: list[str]) -> dict[str, Any]:
    """The counters of data_params.json."""
    rows = counts["n_examples"]
    found: dict[str, Any] = dict.fromkeys(_ALWAYS, 0)
    found |= counts
    found["num_tokens"] = rows * length * (6 if "chosen_labels" in features else 1)
    for unit in ("chars", "bytes"):
        if f"raw_{unit}_count" in counts:
            found[f"average_{unit}_per_sequence"] = -(-counts[f"raw_{unit}_count"] // max(rows, 1))
    if "attention_span" in features:
        found["vsl_packing_factor"] = round(
            counts["num_sequences_before_packing"] / max(rows, 1), 2
        )
    return dict(sorted(found.items()))


_ALWAYS = (
    "n_examples",
    "num_pad_tokens",
    "non_pad_tokens",
    "loss_valid_tokens",
    "num_masked_tokens",
)
