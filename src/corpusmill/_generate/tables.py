"""`sample --input`: the model's text for each record of a table, in batches that survive a kill."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from corpusmill._base.console import Console
from corpusmill._base.errors import explain_os_errors
from corpusmill._base.files import display_path
from corpusmill._base.hashing import digest
from corpusmill._base.units import first_few, plural
from corpusmill._generate.loaded import LoadedModel
from corpusmill._generate.output import Output, Written
from corpusmill._generate.prompts import Prompt, written_field
from corpusmill._generate.settings import SampleOptions
from corpusmill._model.building import weights_digest
from corpusmill._read import fields
from corpusmill._read.tables import PROMPT, Record, Table, read_table
from corpusmill._shape.template import parse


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
