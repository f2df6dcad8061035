"""A corpus's own rows in the ModelZoo layout that suits them."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import changed
from corpusmill._export import hdf5
from corpusmill._export.outputs import Output
from corpusmill._export.samples import MaskedFormat, PairFormat, SampleFormat, ShiftedFormat
from corpusmill._rows.dataset import RowDataset
from corpusmill._rows.settings import ExampleSettings, RowSettings
from corpusmill._rows.source import PackedRow, RowSource
from corpusmill._store.documents import Documents
from corpusmill._tokenize.spans import IMAGE


def hdf5_parts(
    documents: Documents,
    settings: RowSettings,
    examples: ExampleSettings,
    folder: str,
    shuffle: bool,
    shard_tokens: int,
) -> tuple[list[Output], RowSource]:
    length, has_images = settings.seq_len, bool(documents.holds["images"])
    is_shifted = settings.objective != "mlm" and not documents.holds["pairs"]
    if has_images and (settings.packing != "none" or not is_shifted):
        raise CorpusmillError(
            "hdf5 holds images in causal rows of one document. Leave out --packing."
        )
    rows = RowDataset(
        documents, changed(settings, seq_len=length + is_shifted), examples, needs_target=True
    )
    form, sheet, seed = _form(rows, length), rows.source, rows.settings.seed
    if has_images:  # the last token of a window is no input
        sheet = RowSource(documents, replace(sheet.layout, image_margin=1))
    samples = hdf5.Samples(sheet, form, seed, seed if shuffle else None, rows.sequences)
    summary = hdf5.data_params(
        folder, _sections(rows, form, length), form.features, length, Counter()
    )
    return [*samples.parts(folder, shard_tokens // length), summary], sheet


def _sections(rows: RowDataset, form: SampleFormat, length: int) -> dict[str, Any]:
    """The configuration that would have made such rows, as far as readers of the files need it."""
    documents, info = rows.documents, rows.documents.tokenizer
    modes = {"pairs": "dpo", "examples": "finetuning"}
    mode = next((mode for kind, mode in modes.items() if documents.holds[kind]), "pretraining")
    processing = {"huggingface_tokenizer": info.name, "max_seq_length": length}
    processing |= {"eos_id": info.eos, "pad_id": info.pad, "vocab_size": rows.vocab_size}
    dataset: dict[str, Any] = {"use_vsl": "attention_span" in form.features}
    dataset["is_multimodal"] = bool(documents.holds["images"])
    if rows.settings.objective != "causal":
        dataset["training_objective"] = rows.settings.objective
    setup = {"mode": mode, "image_dir": documents.manifest.image_dir}
    return {"setup": setup, "processing": processing, "dataset": dataset}


def _form(rows: RowDataset, length: int) -> SampleFormat:
    documents, info = rows.documents, rows.documents.tokenizer
    base, packing = (length, info.pad, info.eos), rows.settings.packing
    if rows.sequences > 1:
        return PairFormat(*base)
    if rows.masker:
        return MaskedFormat(
            *base, partial(_mask, rows), info.roles["mask"], has_spans=packing != "none"
        )
    images = patches = 0
    for table in documents.tables(1 << 16) if documents.holds["images"] else ():
        is_image = table.marks["flags"] & IMAGE > 0
        images = max(images, int(np.add.reduceat(is_image.astype(int), table.first_marks).max()))
        patches = max(patches, int(table.marks["length"][is_image].max(initial=0)))
    has_spans = packing == "best-fit" or (packing == "concat" and documents.holds["examples"] > 0)
    return ShiftedFormat(*base, len(info.prefix), has_spans, images=images, patches=patches)


def _mask(rows: RowDataset, laid: PackedRow, seed: int, *key: object) -> Any:
    row = rows.label([laid], *key)
    laid.ids[:] = row["input_ids"]
    return row["labels"]
