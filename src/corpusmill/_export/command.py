"""`export`: what each format can hold, and the files that a corpus becomes in it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import shown
from corpusmill._base.hashing import digest
from corpusmill._base.settings import build, chosen, flag
from corpusmill._base.units import format_size, plural
from corpusmill._encode.spans import IMAGE
from corpusmill._export import hdf5, streams, tables
from corpusmill._export.parts import Part, Whole, shards
from corpusmill._export.samples import Form, Masked, Paired, Shifted
from corpusmill._export.settings import ExportSettings
from corpusmill._export.writing import write_export
from corpusmill._rows.account import Account
from corpusmill._rows.block import Laid
from corpusmill._rows.framing import Framing
from corpusmill._rows.layout import selection_of, usual_objective
from corpusmill._rows.rows import Rows
from corpusmill._rows.settings import ExampleSettings, RowSettings
from corpusmill._rows.sheet import Sheet
from corpusmill._store.documents import Documents

_FORMAT = 1  # raised when the same settings would give other files
_STREAMS = ("megatron", "nanogpt", "llmc")
_OF_STREAMS = {"seq_len", "seed", "split", "validation_fraction", "min_tokens", "dedupe"}
_SHARD_TOKENS = {"llmc": 10**8, "parquet": 5 * 10**7, "hdf5": 2 * 10**7, "sagemaker": 10**7}
_VALIDATION_DOCUMENTS = 2000
_SAGEMAKER_VOCABULARY = 50257


def export(documents: Documents, options: Mapping[str, Any], console: Console) -> dict[str, Any]:
    settings = build(ExportSettings, options)
    _check(documents, settings.format, options, console)
    held_out = settings.validation_fraction
    if held_out is None and (
        settings.format in ("nanogpt", "llmc") or options.get("split") not in (None, "all")
    ):
        held_out = min(0.01, _VALIDATION_DOCUMENTS / len(documents))
    splits = ["train", "validation"] if held_out else ["all"]
    if options.get("split") not in (None, "all"):
        splits = [options["split"]]
    job = _Job(documents, settings, is_split=bool(held_out))
    parts: list[Part] = []
    for split in splits:
        found = list(job.parts({**options, "split": split, "validation_fraction": held_out}))
        if job.accounts[split].rows:
            parts += found
        elif split != splits[0]:
            console.warn(
                "no document is held out. Raise --validation-fraction for validation files."
            )
        else:
            raise CorpusmillError(
                f"Nothing of {documents.folder} is left to export. Lower what is held or left out."
            )
    tokenizer = documents.load_tokenizer().with_tokens(job.added)
    parts += hdf5.tokenizer_parts(tokenizer)
    how = [chosen(build(kind, options)) for kind in (RowSettings, ExampleSettings)]
    key = digest(
        _FORMAT, documents.fingerprint, how, held_out, settings.shuffle, [p.name for p in parts]
    )
    out = Path(settings.out).expanduser().absolute()
    result = write_export(out, key, parts, settings.workers, console)
    result |= {"format": settings.format, "vocab_size": tokenizer.info.vocab_size}
    _tell(result, job, console)
    return result | {"splits": msgspec.to_builtins(job.accounts)}


def _check(documents: Documents, format: str, options: Mapping[str, Any], console: Console) -> None:
    holds, info = documents.holds, documents.tokenizer
    kinds = {"pairs": "preference pairs", "images": "images", "examples": "a loss mask"}
    if format not in ("hdf5", "parquet") and (kind := next(filter(holds.get, kinds), None)):
        raise CorpusmillError(
            f"{documents.folder} has {kinds[kind]}, which {format} cannot hold. "
            "Use --format parquet or hdf5."
        )
    if format == "nanogpt" and info.vocab_size > 1 << 16:
        raise CorpusmillError(
            f"The tokenizer {info.name} has ids up to {info.vocab_size - 1:,}, and nanogpt holds "
            "none above 65,535. Use --format llmc or megatron."
        )
    given = chosen(build(RowSettings, options)) | chosen(build(ExampleSettings, options))
    if format in _STREAMS and (unused := sorted(given.keys() - _OF_STREAMS)):
        raise CorpusmillError(
            f"{format} holds whole documents, of which its trainer makes the rows, so "
            f"{flag(unused[0])} does not apply. Leave it out, or use --format parquet."
        )
    if format in _STREAMS and "seq_len" in given:
        console.say(f"{format} holds whole documents, so --seq-len changes nothing.")
    if format == "sagemaker":
        if (
            given.get("objective") == "mlm"
            or given.get("packing", "concat") != "concat"
            or "gap" in given
        ):
            raise CorpusmillError(
                "sagemaker has no labels, and its trainer learns from padding too. Leave out "
                "--objective mlm, --packing and --gap, or use --format parquet."
            )
        if info.vocab_size != _SAGEMAKER_VOCABULARY:
            console.warn(f"SageMaker's example assumes 50,257 tokens. Give it {info.vocab_size}.")
    if format == "hdf5" and "gap" in given:
        raise CorpusmillError("hdf5 cannot mark padding between documents. Leave out --gap.")


@dataclass
class _Job:
    documents: Documents
    settings: ExportSettings
    is_split: bool
    accounts: dict[str, Account] = field(default_factory=dict)
    added: tuple[str, ...] = ()

    def parts(self, options: dict[str, Any]) -> Iterator[Part]:
        """Those of one split."""
        format = self.settings.format
        if format in _STREAMS:
            yield from self._stream(options)
            return
        # Not every trainer keeps packed examples apart.
        usual = "none" if self.documents.holds["examples"] else "concat"
        options["packing"] = options.get("packing") or usual
        objective = "causal" if format == "sagemaker" else usual_objective(self.documents)
        options["objective"] = options.get("objective") or objective
        yield from self._hdf5(options) if format == "hdf5" else self._table(options)

    @property
    def _shard_tokens(self) -> int:
        return self.settings.shard_tokens or _SHARD_TOKENS[self.settings.format]

    def _folder(self, split: str) -> str:
        return f"{split}/" if self.is_split else ""

    def _stream(self, options: dict[str, Any]) -> list[Part]:
        rows, info, format = (
            build(RowSettings, options),
            self.documents.tokenizer,
            self.settings.format,
        )
        framing = Framing.of(info, "causal")
        framing = framing._replace(head=[]) if format == "llmc" else framing
        selection = selection_of(rows, build(ExampleSettings, options))
        stream = streams.Stream(
            self.documents, framing, selection, rows.seed if self.settings.shuffle else None
        )
        self.accounts[rows.split] = stream.plan.account
        name = "val" if rows.split == "validation" else "train"
        if format == "megatron":
            return streams.megatron(stream, name, info.vocab_size)
        if format == "nanogpt":
            return streams.nanogpt(stream, name)
        return streams.llmc(stream, name, info.vocab_size, self._shard_tokens)

    def _rows(self, options: dict[str, Any]) -> Rows:
        rows = Rows(self.documents, options, needs_target=True)
        self.accounts[options["split"]], self.added = rows._sheet.plan.account, rows._added
        return rows

    def _table(self, options: dict[str, Any]) -> Iterator[Part]:
        rows, split = self._rows(options), options["split"]
        row_at = rows.shuffled().__getitem__ if self.settings.shuffle else rows._reading()
        ranges = shards(len(rows), self._shard_tokens // rows._settings.seq_len)
        name = "train" if split == "all" else split
        columns = tables.columns_for(rows)
        for number, positions in enumerate(ranges):
            stem = f"{name}-{number:05}-of-{len(ranges):05}"
            if self.settings.format == "parquet":
                yield Whole(
                    f"{stem}.parquet",
                    partial(tables.write_parquet, rows, columns, row_at, positions),
                )
            else:
                write = partial(tables.write_sagemaker, rows, row_at, positions)
                yield Whole(f"{self._folder(split)}{stem}.json.gz", write)

    def _hdf5(self, options: dict[str, Any]) -> Iterator[Part]:
        documents, info = self.documents, self.documents.tokenizer
        length = build(RowSettings, options).seq_len
        is_shifted = options["objective"] != "mlm" and not documents.holds["pairs"]
        if documents.holds["images"] and (options["packing"] != "none" or not is_shifted):
            raise CorpusmillError(
                "hdf5 holds images in causal rows of one document. Leave out --packing."
            )
        rows = self._rows(options | {"seq_len": length + is_shifted})
        form, sheet, seed = _form(rows, length), rows._sheet, rows._settings.seed
        if documents.holds["images"]:  # the last token of a window is no input
            sheet = Sheet(documents, replace(sheet.layout, image_margin=1))
            self.accounts[options["split"]] = sheet.plan.account
        samples = hdf5.Samples(
            sheet, form, seed, seed if self.settings.shuffle else None, rows._sequences
        )
        folder = self._folder(options["split"])
        yield from samples.parts(folder, self._shard_tokens // length)
        processing = {"huggingface_tokenizer": info.name, "max_seq_length": length}
        processing |= {"eos_id": info.eos, "pad_id": info.pad, "vocab_size": rows.vocab_size}
        mode = (
            "dpo"
            if rows._sequences > 1
            else "finetuning"
            if documents.holds["examples"]
            else "pretraining"
        )
        dataset: dict[str, Any] = {"use_vsl": "attention_span" in form.features}
        dataset |= {"is_multimodal": bool(documents.holds["images"])}
        if options["objective"] != "causal":
            dataset["training_objective"] = options["objective"]
        setup = {"mode": mode, "image_dir": documents.manifest.image_dir}
        sections = {"setup": setup, "processing": processing, "dataset": dataset}
        yield hdf5.data_params(folder, sections, form.features, length, Counter())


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


def _tell(result: dict[str, Any], job: _Job, console: Console) -> None:
    files, out = plural(len(result["files"]), "file"), shown(result["out"])
    verb = "Exported to" if result["files_written"] else "Up to date:"
    console.say(f"{verb} {out}: {files}, {format_size(result['stored_bytes'])}.")
    for split, account in job.accounts.items():
        noun = "document" if job.settings.format in _STREAMS else "row"
        count = account.rows // (2 if job.documents.holds["pairs"] else 1)
        losses = f"; {account.losses()}" if account.losses() else ""
        name = "" if split == "all" else f"{split}: "
        console.say(f"  {name}{plural(count, noun)}, {plural(account.filled, 'token')}{losses}.")
