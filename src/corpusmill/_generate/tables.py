"""`sample --input`: the model's text for each record of a table, in batches that survive a kill.

A hidden journal lies beside the output. Each line is a finished batch under a key of all that
decided it, or the digest of a file that was written. So a killed call goes on, and no file but our
own unedited one is replaced.
"""

import csv
import io
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.files import display_path, read_bytes, write_bytes
from corpusmill._base.hashing import digest
from corpusmill._base.journal import Journal
from corpusmill._base.ownership import refuse_file_of_run
from corpusmill._base.units import first_few, plural
from corpusmill._generate.loaded import LoadedModel
from corpusmill._generate.prompts import Prompt, written_field
from corpusmill._generate.settings import SampleOptions
from corpusmill._model.building import weights_digest
from corpusmill._read import fields
from corpusmill._read.tables import PROMPT, Record, Table, read_table
from corpusmill._shape.template import parse

# A spreadsheet would compute such a cell. A negative number is harmless.
_FORMULA = re.compile(r"(?![-+]\d+([.,]\d+)?\Z)([\t\r]|\s*[-+=@＝＋－＠])")
# Where the list separator is a semicolon or a tab, it also splits there and at line breaks, even
# inside quotes. A list's dash, or a number's sign, is harmless unless a function or link follows.
_FORMULA_WITHIN = re.compile(
    r'(?<=[;\t\r\n])(?=[ "]*(?:[=＝]|[-+@＋－＠]'
    r"(?:(?!\s|\Z|[\d.,]+(?:[\s;]|\Z))|[^;\n]*(?:\w\(|\|))))"
)


class Written(NamedTuple):
    """The model's text for one record."""

    text: str
    is_cut: bool = False
    is_unfinished: bool = False


class _Entry(msgspec.Struct):
    key: str
    batch: list[Written] | None = None  # Without one, the key is a file's digest.


class Output:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in (".csv", ".jsonl"):
            raise CorpusmillError(f"--out {display_path(path)} must end in .csv or .jsonl.")
        refuse_file_of_run(path)
        self._path = path
        self._journal = Journal(path.with_name(f".{path.name}.corpusmill"), _Entry)
        self._refuse_foreign()
        entries = self._journal.read()
        self.batches = {entry.key: entry.batch for entry in entries if entry.batch}
        self.has_replaced = False  # An earlier output with other content was there.
        self._journal.rewrite(entries)  # A folder that cannot be written shows before any work.

    def _refuse_foreign(self) -> None:
        """The journal is read anew, since another call may have written the file meanwhile."""
        if not self._path.exists():
            return
        key = xxhash.xxh3_128_hexdigest(read_bytes(self._path))
        if _Entry(key) not in self._journal.read():
            raise CorpusmillError(
                f"--out {display_path(self._path)} exists, and is not as `sample` wrote it. "
                "Name another file, or delete that one."
            )

    def add(self, key: str, batch: list[Written] | None) -> None:
        self._journal.append(_Entry(key, batch))
        if batch:
            self.batches[key] = batch

    def write(self, records: list[Any], field: str, results: list[Written]) -> str:
        """Write the records with the model's texts. Return the column that those went into."""
        rows = [dict(r) if isinstance(r, dict) else dict(fields.leaves(r)) for r in records]
        names = list(dict.fromkeys(name for row in rows for name in row))
        column = fields.match(names, field) or field
        while any(row.get(column) not in (None, "") for row in rows):
            column += "_generated"
        for row, result in zip(rows, results, strict=True):
            row[column] = result.text
        if self._path.suffix.lower() == ".csv":
            data = _as_csv(list(dict.fromkeys([*names, column])), rows)
        else:
            lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            data = "".join(lines).encode(errors="backslashreplace")
        self._refuse_foreign()
        self.add(xxhash.xxh3_128_hexdigest(data), None)
        self.has_replaced = self._path.exists() and read_bytes(self._path) != data
        write_bytes(self._path, data)
        return column


def _as_csv(names: list[str], rows: list[dict[str, Any]]) -> bytes:
    text = io.StringIO()
    cells: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(text).writerows(map(_cell, row) for row in cells)
    return text.getvalue().encode("utf-8-sig", "replace")  # Excel needs the mark to read UTF-8.


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    value = _FORMULA_WITHIN.sub("'", value)
    return f"'{value}" if _FORMULA.match(value) else value


class _Job(NamedTuple):
    """The columns that the model reads, the one that it writes, and how it does a batch."""

    read: list[str]
    written: str
    work: Callable[[list[list[str]]], list[Written]]


def sample_table(model: LoadedModel, options: SampleOptions, console: Console) -> dict[str, Any]:
    settings = options.records
    assert settings.input
    assert settings.out
    out = Path(settings.out).expanduser().absolute()
    table = read_table(settings.input, options.read, console)
    job, records = _job_for(model, table, settings.text_key), table.records
    inputs = [[record.text(key) for key in job.read] for record in records]
    with explain_os_errors(out):
        output = Output(out)
        source = model.source
        key = digest(
            *(weights_digest(model.weights.model), source.tokenizer.info.identity, job.written),
            *(source.tokenizer.config, source.seq_len, model.template),
            msgspec.structs.replace(model.settings, device=""),
        )
        results: list[Written] = []
        count = 0
        with console.progress("Writing", len(records)) as show_progress:
            for start in range(0, len(records), settings.batch_size):
                batch = inputs[start : start + settings.batch_size]
                batch_key = digest(key, start, batch)
                if batch_key not in output.batches:
                    model.seed(start)
                    output.add(batch_key, job.work(batch))
                    count += len(batch)
                results += output.batches[batch_key]
                show_progress(len(results), f"{len(results):,} of {plural(len(records), 'record')}")
        column = output.write([record.values for record in records], job.written, results)
    _tell(records, results, console)
    if output.has_replaced:
        console.say(f"Replaced an earlier output of `sample` in {display_path(out)}.")
    console.say(
        f"{plural(len(records), 'record')} in {display_path(out)}, with the column {column}."
    )
    cut, unfinished = sum(r.is_cut for r in results), sum(r.is_unfinished for r in results)
    counts = {
        "records": len(records),
        "records_written": count,
        "cut": cut,
        "unfinished": unfinished,
    }
    return {"out": str(out), "field": column} | counts


def _job_for(model: LoadedModel, table: Table, text_key: str | None) -> _Job:
    first = table.records[0]
    if model.template and not text_key:
        template, keys = model.template, parse(model.template.text)[1]
        there = [key for key in keys if fields.lookup(first.values, key) is not fields.MISSING]
        # A column that is there but empty is waiting to be written.
        is_empty = {key: not any(record.text(key) for record in table.records) for key in there}
        given = [k for k in there if not (is_empty[k] and fields.match(template.train_on, k))]
        written = written_field(template, given)
        read = list(dict.fromkeys(keys[: keys.index(written)]))

        def fill(batch: list[list[str]]) -> list[Written]:
            records = [dict(zip(read, values, strict=True)) for values in batch]
            prompts = [model.prompter.filling(template, record, written) for record in records]
            return _write(model, prompts)

        return _Job(read, written, fill)

    if model.is_fine_tuned:
        keys = model.labeller.text_keys
        if len(keys) == 1 and (text_key or fields.match(table.names, keys[0]) is None):
            keys = [text_key or table.column(PROMPT)]
        return _Job(keys, "label", lambda b: [Written(model.labeller.label(x)["text"]) for x in b])
    read = [text_key or table.column(PROMPT)]
    if not model.is_causal:
        fill_masks = model.mask_filler.fill
        return _Job(read, "filled", lambda b: [Written(fill_masks(x)["text"]) for (x,) in b])
    written = "answer" if model.chat else "completion"
    return _Job(read, written, lambda b: _write(model, [model.prompt_for(x) for (x,) in b]))


def _write(model: LoadedModel, prompts: list[Prompt]) -> list[Written]:
    return [
        Written(d.text.removeprefix(d.lead).strip(), bool(d.prompt.cut), not d.has_stopped)
        for d in model.writer.write(prompts)
    ]


def _tell(records: list[Record], results: list[Written], console: Console) -> None:
    pairs = list(zip(records, results, strict=True))
    if cut := [f"{r.file.unit} {r.number}" for r, result in pairs if result.is_cut]:
        console.warn(f"{plural(len(cut), 'prompt')} had to be cut to fit: {first_few(cut)}.")
    if long := [f"{r.file.unit} {r.number}" for r, result in pairs if result.is_unfinished]:
        console.say(f"--tokens ended {plural(len(long), 'text')}: {first_few(long)}.")
