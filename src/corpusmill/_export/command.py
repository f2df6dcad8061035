"""`export`: the files that a corpus becomes, split by split."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path
from corpusmill._base.hashing import digest
from corpusmill._base.settings import changed, non_defaults
from corpusmill._base.units import format_size, plural
from corpusmill._export import hdf5, streams, tables
from corpusmill._export.limits import STREAMS, check
from corpusmill._export.outputs import Output, WholeFile, shards
from corpusmill._export.rows_as_hdf5 import hdf5_parts
from corpusmill._export.settings import ExportOptions, ExportSettings
from corpusmill._export.writing import write_export
from corpusmill._rows.account import Account
from corpusmill._rows.dataset import RowDataset
from corpusmill._rows.layout import Framing, selection_of, usual_objective
from corpusmill._rows.selection import usual_validation_fraction
from corpusmill._rows.settings import ExampleSettings, RowSettings
from corpusmill._rows.source import RowSource
from corpusmill._store.documents import Documents

_FORMAT = 1  # raised when the same settings would give other files
_SHARD_TOKENS = {"llmc": 10**8, "parquet": 5 * 10**7, "hdf5": 2 * 10**7, "sagemaker": 10**7}


def export(documents: Documents, options: ExportOptions, console: Console) -> dict[str, Any]:
    settings, rows = options.export, options.rows
    check(documents, options, console)
    held_out = rows.validation_fraction if "validation_fraction" in options.given else None
    if held_out is None and (settings.format in ("nanogpt", "llmc") or rows.split != "all"):
        held_out = usual_validation_fraction(len(documents))
    splits = ["train", "validation"] if held_out and rows.split == "all" else [rows.split]
    job = _Job(documents, settings, options.examples, is_split=bool(held_out))
    parts: list[Output] = []
    for split in splits:
        found = list(job.parts(changed(rows, split=split, validation_fraction=held_out or 0)))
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
    how = [non_defaults(rows), non_defaults(options.examples)]
    key = digest(
        _FORMAT, documents.fingerprint, how, held_out, settings.shuffle, [p.name for p in parts]
    )
    out = Path(settings.out).expanduser().absolute()
    result = write_export(out, key, parts, settings.workers, console)
    result |= {"format": settings.format, "vocab_size": tokenizer.info.vocab_size}
    _tell(result, job, console)
    return result | {"splits": msgspec.to_builtins(job.accounts)}


@dataclass
class _Job:
    documents: Documents
    settings: ExportSettings
    examples: ExampleSettings
    is_split: bool
    accounts: dict[str, Account] = field(default_factory=dict)
    added: tuple[str, ...] = ()

    def parts(self, settings: RowSettings) -> Iterator[Output]:
        """Those of one split."""
        format = self.settings.format
        if format in STREAMS:
            yield from self._stream(settings)
            return
        # Not every trainer keeps packed examples apart.
        usual = "none" if self.documents.holds["examples"] else "concat"
        objective = "causal" if format == "sagemaker" else usual_objective(self.documents)
        settings = changed(
            settings, packing=settings.packing or usual, objective=settings.objective or objective
        )
        yield from self._hdf5(settings) if format == "hdf5" else self._table(settings)

    @property
    def _shard_tokens(self) -> int:
        return self.settings.shard_tokens or _SHARD_TOKENS[self.settings.format]

    def _folder(self, split: str) -> str:
        return f"{split}/" if self.is_split else ""

    def _stream(self, settings: RowSettings) -> list[Output]:
        rows, info = settings, self.documents.tokenizer
        format = self.settings.format
        framing = Framing.of(info, "causal")
        if format == "llmc":  # every document must end in the token that is then put before it
            framing = Framing([], framing.tail, each_piece=True)
        selection = selection_of(rows, self.examples)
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

    def _note(self, split: str, sheet: RowSource) -> None:
        self.accounts[split] = sheet.plan.account
        self.added = sheet.layout.fim.added if sheet.layout.fim else ()

    def _table(self, settings: RowSettings) -> Iterator[Output]:
        rows, split = (
            RowDataset(self.documents, settings, self.examples, needs_target=True),
            settings.split,
        )
        self._note(split, rows.source)
        row_at = rows.shuffled().__getitem__ if self.settings.shuffle else rows.sequential_getter()
        ranges = shards(len(rows), self._shard_tokens // rows.settings.seq_len)
        name = "train" if split == "all" else split
        columns = tables.columns_for(rows)
        for number, positions in enumerate(ranges):
            stem = f"{name}-{number:05}-of-{len(ranges):05}"
            if self.settings.format == "parquet":
                yield WholeFile(
                    f"{stem}.parquet",
                    partial(tables.write_parquet, rows, columns, row_at, positions),
                )
            else:
                write = partial(tables.write_sagemaker, rows, row_at, positions)
                yield WholeFile(f"{self._folder(split)}{stem}.json.gz", write)

    def _hdf5(self, settings: RowSettings) -> list[Output]:
        where = self._folder(settings.split), self.settings.shuffle, self._shard_tokens
        parts, sheet = hdf5_parts(self.documents, settings, self.examples, *where)
        self._note(settings.split, sheet)
        return parts


def _tell(result: dict[str, Any], job: _Job, console: Console) -> None:
    files, out = plural(len(result["files"]), "file"), display_path(result["out"])
    verb = "Exported to" if result["files_written"] else "Up to date:"
    console.say(f"{verb} {out}: {files}, {format_size(result['stored_bytes'])}.")
    for split, account in job.accounts.items():
        noun = "document" if job.settings.format in STREAMS else "row"
        count = account.rows // (2 if job.documents.holds["pairs"] else 1)
        losses = f"; {account.losses()}" if account.losses() else ""
        name = "" if split == "all" else f"{split}: "
        console.say(f"  {name}{plural(count, noun)}, {plural(account.filled, 'token')}{losses}.")
