"""Tests of the sample formats' keys, and of the worked examples in the docstrings."""

import dataclasses
from collections import Counter

import numpy as np
import pytest

from corpusmill._export import samples as export_samples
from corpusmill._export.samples import BaseFormat, MaskedFormat, PairFormat, ShiftedFormat
from corpusmill._integrations.modelzoo import modes, packing
from corpusmill._integrations.modelzoo.modes import (
    EncoderFormat,
    FixedFractionMasking,
    GeneratedFormat,
)
from corpusmill._rows.plan import key_of
from corpusmill._rows.source import PackedRow, Placement

MASKING = FixedFractionMasking(0.15, 4, (0, 1), (2,), 600)
FORMATS = [
    ShiftedFormat(8, 0, 2),
    MaskedFormat(8, 0, 2, MASKING, 4),
    PairFormat(8, 0, 2),
    EncoderFormat(8, 0, 2, documents=None),
    GeneratedFormat(documents=None, features=["a"]),
]


def variants(value):
    """Yield each compared field's name, with a copy of the dataclass in which only it differs."""
    for field in dataclasses.fields(value):
        old = getattr(value, field.name)
        if not field.compare:
            continue
        if dataclasses.is_dataclass(old):
            changes = [(f"{field.name}.{name}", new) for name, new in variants(old)]
        elif isinstance(old, bool):
            changes = [(field.name, not old)]
        elif isinstance(old, int | float):
            changes = [(field.name, old + 1)]
        elif isinstance(old, tuple | list):
            changes = [(field.name, type(old)([*old, 9]))]
        else:
            changes = [(field.name, "another value")]
        for name, new in changes:
            yield name, dataclasses.replace(value, **{field.name: new})


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: type(format).__name__)
def test_every_field_of_a_sample_format_is_in_its_key(format):
    key = key_of(format)
    assert [name for name, other in variants(format) if key_of(other) == key] == []


def test_every_sample_format_is_tested_and_has_a_key_of_its_own():
    classes = {
        value
        for module in (export_samples, modes)
        for name, value in vars(module).items()
        if name.endswith("Format") and dataclasses.is_dataclass(value)
    }
    assert classes - {BaseFormat} == {type(format) for format in FORMATS}
    assert len({key_of(format) for format in FORMATS}) == len(FORMATS)


def test_a_shifted_sample_with_two_documents():
    ids = np.array([11, 12, 13, 2, 21, 22, 2, 0, 0])
    pieces = [Placement(0, 0, 4), Placement(1, 4, 7)]
    row = PackedRow(ids, (ids != 0).astype(int), np.arange(9), pieces, None, [])
    format = ShiftedFormat(8, pad_id=0, eos_id=2, use_vsl=True)
    data = format([row], Counter())["data"].tolist()
    assert dict(zip(format.features, data, strict=True)) == {
        "input_ids": [11, 12, 13, 2, 21, 22, 0, 0],
        "attention_mask": [1, 1, 1, 1, 1, 1, 0, 0],
        "labels": [12, 13, 2, 21, 22, 2, 0, 0],
        "attention_span": [3, 2, 1, 0, 1, 0, 0, 0],
        "position_ids": [0, 1, 2, 3, 0, 1, 0, 0],
    }


@pytest.mark.parametrize(
    ("packer", "rows"),
    [
        (packing.NextFitPacker, [[6], [4, 3], [2, 1]]),
        (packing.BackwardMergePacker, [[3], [6], [2, 4, 1]]),
    ],
)
def test_vsl_packing(packer, rows):
    lengths = np.array([3, 6, 2, 4, 1])
    order, bins = packer(8).bins(lengths)
    assert [lengths[order][bins == bin].tolist() for bin in np.unique(bins)] == rows
