"""Turning packed rows into the arrays that Cerebras's trainers read.

A sample is one entry of an HDF5 file: an array for each of the file's datasets. The main one,
`data`, stacks several features of `seq_len` positions each. docs/other-trainers.md lists them.

Fields are named after ModelZoo's keys where it has one. VSL (variable sequence length) is its name
for packing several sequences into a row, with two more features that keep them apart.
"""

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

# A masking replaces some of a row's ids in place, given a key for its random draws. It returns the
# labels, which are negative where nothing is predicted.
Masking = Callable[..., NDArray[np.int64]]

_VSL_FEATURES = ["attention_span", "position_ids"]
_MULTIMODAL_FEATURES = [
    "text_input_ids",
    "loss_mask",
    "labels",
    "key_padding_mask",
    "token_modality_idx",
]


class SampleFormat(Protocol):
    """One way to turn packed rows into a sample."""

    @property
    def features(self) -> list[str]:
        """Return the features' names, as data_params.json lists them."""

    def __call__(self, rows: list[PackedRow], counts: Counts, *key: object) -> Sample:
        """Make a sample and add its tokens to `counts`. `key` decides all random draws."""


@dataclass(frozen=True)
class BaseFormat:
    """What the formats with a `data` array of token ids have in common."""

    seq_len: int
    pad_id: int
    eos_id: int | None

    def new_data(self, *fills: int) -> NDArray[np.int32]:
        """Return an array with one feature for each of these values, and filled with it."""
        return np.repeat(np.array(fills, np.int32)[:, None], self.seq_len, axis=1)

    def count_tokens(
        self, counts: Counts, inputs: NDArray[Any], trained: int, masked: int | None = None
    ) -> None:
        """Update ModelZoo's counters. Unless `masked` is given, it is every untrained position."""
        pads = int(np.count_nonzero(inputs == self.pad_id))
        ends = 0
        if self.eos_id not in (None, self.pad_id):
            ends = int(np.count_nonzero(inputs == self.eos_id))
        counts["num_pad_tokens"] += pads
        counts["non_pad_tokens"] += inputs.size - pads - ends
        counts["loss_valid_tokens"] += int(trained)
        counts["num_masked_tokens"] += int(inputs.size - trained if masked is None else masked)


def _fill_vsl(features: NDArray[np.int32], row: PackedRow, size: int, counts: Counts) -> None:
    """Fill in `attention_span` and `position_ids` for the row's first `size` positions."""
    for piece in row.pieces:
        positions = np.arange(min(piece.stop, size) - piece.start)
        features[:, piece.start : piece.start + len(positions)] = positions[::-1], positions
    counts["num_sequences_before_packing"] += len(row.pieces)


@dataclass(frozen=True)
class ShiftedFormat(BaseFormat):
    """A causal sample, made from a row of up to `seq_len` + 1 tokens.

    Each label is the next token, and the feature that ModelZoo calls `attention_mask` holds each
    label's loss weight. Here `seq_len` is 8, padding is 0, EOS is 2, and VSL packs two documents:

        packed row      11 12 13  2 21 22  2  0  0

        input_ids       11 12 13  2 21 22  0  0      The last token is no input.
        attention_mask   1  1  1  1  1  1  0  0
        labels          12 13  2 21 22  2  0  0      The first token is no label.
        attention_span   3  2  1  0  1  0  0  0      This many inputs of the same piece follow.
        position_ids     0  1  2  3  0  1  0  0

    The row is shifted as a whole, so the first EOS learns to predict 21, as it does in ModelZoo.
    """

    bos_length: int = 0  # The layout puts this many tokens before a document.
    use_vsl: bool = False
    inverted_mask: bool = False
    short_seq_prob: float = 0.0
    max_num_img: int = 0  # It is 0 unless the samples are multimodal.
    num_patches: int = 1
    use_single_image_token: bool = False

    @property
    def features(self) -> list[str]:
        if self.max_num_img:
            return list(_MULTIMODAL_FEATURES)
        return ["input_ids", "attention_mask", "labels", *(_VSL_FEATURES if self.use_vsl else [])]

    def __call__(self, rows: list[PackedRow], counts: Counts, *key: object) -> Sample:
        row = rows[0]
        size = self._tokens_kept(row, counts, key) - 1
        if self.bos_length:
            self._weigh_bos_tokens(row)
        if not self.use_single_image_token:
            for image in row.images:
                row.ids[image.start : image.stop] = self.pad_id

        if self.use_vsl or self.max_num_img:
            data = self.new_data(self.pad_id, 0, self.pad_id, 0, 0)
        else:
            data = self.new_data(self.pad_id, 0, self.pad_id)
        data[0, :size] = row.ids[:size]
        data[1, :size] = row.weights[1 : size + 1]
        data[2, :size] = row.ids[1 : size + 1]
        if self.inverted_mask:
            data[1] = data[1] == 0
        self.count_tokens(counts, data[0], int(data[1].sum()))
        if self.use_vsl:
            _fill_vsl(data[3:], row, size, counts)
        if self.max_num_img:
            return self._multimodal_sample(data, row, size)
        return {"data": data}

    def _tokens_kept(self, row: PackedRow, counts: Counts, key: tuple[object, ...]) -> int:
        """Return the row's size or, with the chance `short_seq_prob`, a smaller random one."""
        if self.short_seq_prob:
            chance_draw, size_draw = draws(2, "short", *key).tolist()
            if chance_draw < self.short_seq_prob * 2**64:
                size = min(2 + size_draw % max(self.seq_len - 2, 1), row.size)
                counts["tokens_cut_by_short_seq_prob"] += row.size - size
                return int(size)
        return row.size

    def _weigh_bos_tokens(self, row: PackedRow) -> None:
        """Give each BOS inside the row the weight of the text that it opens, as ModelZoo does."""
        for piece in row.pieces[1:]:
            starts_with_bos = row.places[piece.start] < 0
            if starts_with_bos:
                text_start = piece.start + self.bos_length
                weight = row.weights[text_start] if text_start < piece.stop else 1
                row.weights[piece.start : text_start] = weight

    def _multimodal_sample(self, data: NDArray[np.int32], row: PackedRow, size: int) -> Sample:
        """Fill in `key_padding_mask` and `token_modality_idx`, and add the images' datasets."""
        flags = row.mark_column("flags")[:size]
        data[3] = 1
        data[3, :size] = flags & UNATTENDED > 0
        data[4, :size] = flags & IMAGE > 0
        # ModelZoo fills the unused slots with `seq_len` and with the text "None".
        locations = np.full((self.max_num_img, self.num_patches), self.seq_len, np.int32)
        paths = np.full(self.max_num_img, "None", object)
        for slot, image in enumerate(row.images):
            locations[slot] = np.arange(image.start, image.stop)
            paths[slot] = image.path
        has_image = np.array([bool(row.images)])
        return {"data": data, "img_path": paths, "has_img": has_image, "img_data_loc": locations}


@dataclass(frozen=True)
class MaskedFormat(BaseFormat):
    """A sample for a masked language model. Its labels are a dataset of their own.

    With a `gathered_fraction`, the labels do not lie at their positions. They are listed with their
    positions and weights, in as many slots as that fraction of `seq_len`.
    """

    masking: Masking
    mask_id: int
    ignore_index: int = -100
    gathered_fraction: float = 0.0
    use_vsl: bool = False

    @property
    def features(self) -> list[str]:
        features = ["input_ids", "attention_mask"]
        if self.use_vsl:
            features += _VSL_FEATURES
        features.append("labels")
        if self.gathered_fraction:
            features += ["masked_lm_positions", "masked_lm_mask"]
        return features

    def __call__(self, rows: list[PackedRow], counts: Counts, *key: object) -> Sample:
        row = rows[0]
        labels = self.masking(row, *key)
        targets = np.flatnonzero(labels >= 0)
        data = np.zeros((4 if self.use_vsl else 2, self.seq_len), np.int32)
        data[0] = row.ids
        data[1, : row.size] = 1
        if self.use_vsl:
            _fill_vsl(data[2:], row, row.size, counts)
        masked = int(np.count_nonzero(row.ids == self.mask_id))
        self.count_tokens(counts, data[0], len(targets), masked)

        if not self.gathered_fraction:
            labels = np.where(labels < 0, self.ignore_index, labels)
            return {"data": data, "labels": labels[None].astype(np.int32)}
        slots = np.zeros((3, math.ceil(self.gathered_fraction * self.seq_len)), np.int32)
        slots[0] = self.ignore_index
        slots[:, : len(targets)] = labels[targets], targets, np.ones(len(targets))
        return {"data": data, "labels": slots}


@dataclass(frozen=True)
class PairFormat(BaseFormat):
    """A preference pair for DPO: the ids, loss mask and shifted labels of each of two rows."""

    @property
    def features(self) -> list[str]:
        names = ("input_ids", "attention_mask", "labels")
        return [f"{side}_{name}" for side in ("chosen", "rejected") for name in names]

    def __call__(self, rows: list[PackedRow], counts: Counts, *key: object) -> Sample:
        data = self.new_data(self.pad_id, 0, self.pad_id, self.pad_id, 0, self.pad_id)
        for (ids, mask, labels), row in zip((data[:3], data[3:]), rows, strict=True):
            ids[:] = row.ids
            mask[:-1] = row.weights[1:] != 0
            labels[:-1] = np.where(mask[:-1], row.ids[1:], self.pad_id)
            self.count_tokens(counts, ids, int(mask.sum()))
        return {"data": data}
