"""A corpus's own rows in the ModelZoo layout that suits them."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import build
from corpusmill._encode.spans import IMAGE
from corpusmill._export import hdf5
from corpusmill._export.parts import Part
from corpusmill._export.samples import Form, Masked, Paired, Shifted
from corpusmill._rows.block import Laid
from corpusmill._rows.rows import Rows
from corpusmill._rows.settings import RowSettings
from corpusmill._rows.sheet import Sheet
from corpusmill._store.documents import Documents


def hdf5_parts(
    documents: Documents, options: dict[str, Any], folder: str, shuffle: bool, shard_tokens: int
) -> tuple[list[Part], Sheet]:
    length, has_images = build(RowSettings, options).seq_len, bool(documents.holds["images"])
    is_shifted = options["objective"] != "mlm" and not documents.holds["pairs"]
    if has_images and (options["packing"] != "none" or not is_shifted):
        raise CorpusmillError(
            "hdf5 holds images in causal rows of one document. Leave out --packing."
        )
    rows = Rows(documents, options | {"seq_len": length + is_shifted}, needs_target=True)
    form, sheet, seed = _form(rows, length), rows._sheet, rows._settings.seed
    if has_images:  # the last token of a window is no input
        sheet = Sheet(documents, replace(sheet.layout, image_margin=1))
    samples = hdf5.Samples(sheet, form, seed, seed if shuffle else None, rows._sequences)
    summary = hdf5.data_params(
        folder, _sections(rows, form, length), form.features, length, Counter()
    )
    return [*samples.parts(folder, shard_tokens // length), summary], sheet


def _sections(rows: Rows, form: Form, length: int) -> dict[str, Any]:
    """The configuration that would have made such rows, as far as readers of the files need it."""
    documents, info = rows._documents, rows._documents.tokenizer
    modes = {"pairs": "dpo", "examples": "finetuning"}
    mode = next((mode for kind, mode in modes.items() if documents.holds[kind]), "pretraining")
    processing = {"huggingface_tokenizer": info.name, "max_seq_length": length}
    processing |= {"eos_id": info.eos, "pad_id": info.pad, "vocab_size": rows.vocab_size}
    dataset: dict[str, Any] = {"use_vsl": "attention_span" in form.features}
    dataset["is_multimodal"] = bool(documents.holds["images"])
    if rows._settings.objective != "causal":
        dataset["training_objective"] = rows._settings.objective
    setup = {"mode": mode, "image_dir": documents.manifest.image_dir}
    return {"setup": setup, "processing": processing, "dataset": dataset}


def _form(rows: Rows, length: int) -> Form:
    documents, info = rows._documents, rows._documents.tokenizer
    base, packing = (length, info.pad, info.eos), rows._settings.packing
    if rows._sequences > 1:
        return Paired(*base)
    if rows._masker:
        return Masked(*base, partial(_mask, rows), info.roles["mask"], has_spans=packing != "none")
    images = patches = 0
    for table in documents.tables(1 << 16) if documents.holds["images"] else ():
        is_image = table.marks["flags"] & IMAGE > 0
        images = max(images, int(np.add.reduceat(is_image.astype(int), table.first_marks).max()))
        patches = max(patches, int(table.marks["length"][is_image].max(initial=0)))
    has_spans = packing == "best-fit" or (packing == "concat" and documents.holds["examples"] > 0)
    return Shifted(*base, len(info.prefix), has_spans, images=images, patches=patches)


def _mask(rows: Rows, laid: Laid, seed: int, *key: object) -> Any:
    row = rows._row([laid], *key)
    laid.ids[:] = row["input_ids"]
    return row["labels"]
