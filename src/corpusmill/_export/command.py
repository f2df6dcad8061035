"""The `export` command, the table of its formats, and what each can hold."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path
from corpusmill._base.hashing import digest
from corpusmill._base.settings import changed, flag, non_defaults
from corpusmill._base.units import format_size, plural
from corpusmill._export import hdf5, streams, tables
from corpusmill._export.folder import Splits
from corpusmill._export.outputs import Output, SplitOutputs, SplitRequest
from corpusmill._export.settings import ExportFormat, ExportOptions
from corpusmill._export.writing import write_export
from corpusmill._rows.account import Account
from corpusmill._rows.filters import filter_settings
from corpusmill._rows.subset import lowest_draw, usual_validation_fraction
from corpusmill._store.documents import Documents

_VERSION = 2  # Raise this when the same settings would give other files.
_LOOKED_AT = 4096  # Of more documents than this, the usual share is sure to hold some.
_LARGEST_USUAL_FRACTION = 0.3

STREAMS = ("megatron", "nanogpt", "llmc")
_OF_STREAMS = {"seq_len", "seed", "split", "validation_fraction", *filter_settings()}
_SAGEMAKER_VOCABULARY = 50257
_NANOGPT_VOCABULARY = 50304  # It assumes this without a meta.pkl, and we write no pickle.


class OutputFormat(NamedTuple):
    """All that the command knows of a format."""

    outputs_of: Callable[[SplitRequest], SplitOutputs]
    unit: str  # The files hold either "document" or "row".
    shard_tokens: int = 0  # This is the default of --shard-tokens, for formats that have shards.
    needs_validation: bool = False  # Its trainer always expects validation files.


FORMATS: dict[ExportFormat, OutputFormat] = {
    "hdf5": OutputFormat(hdf5.hdf5_outputs, "row", 20_000_000),
    "parquet": OutputFormat(tables.parquet_outputs, "row", 50_000_000),
    "sagemaker": OutputFormat(tables.sagemaker_outputs, "row", 10_000_000),
    "megatron": OutputFormat(streams.megatron_outputs, "document"),
    "nanogpt": OutputFormat(streams.nanogpt_outputs, "document", needs_validation=True),
    "llmc": OutputFormat(streams.llmc_outputs, "document", 100_000_000, needs_validation=True),
}


def export(documents: Documents, options: ExportOptions, console: Console) -> dict[str, Any]:
    """Write the files that are not there yet, and return the result for `--json`."""
    settings = options.export
    _refuse_what_is_lost(documents, options, console)
    held_out = _validation_fraction(documents, options)

    outputs: list[Output] = []
    accounts: dict[str, Account] = {}
    names: dict[str, list[str]] = {}
    plan_keys = []
    for request in _split_requests(documents, options, held_out):
        split = FORMATS[settings.format].outputs_of(request)
        if not split.plan.account.rows and request.rows.split == "validation":
            if "validation_fraction" in options.given or not accounts:
                raise CorpusmillError(
                    f"No document of {documents.folder} is held out for validation. Raise "
                    "--validation-fraction, or give --validation-fraction 0 for no such files."
                )
            console.warn(
                f"{documents.folder} has too few documents to hold one out. For validation files, "
                "prepare its text in smaller ones, as with --document-per paragraph."
            )
            continue
        if not split.plan.account.rows:
            raise CorpusmillError(
                f"Nothing of {documents.folder} is left to export. Lower what is held or left out."
            )
        outputs += split.outputs
        plan_keys.append(split.plan.key)
        accounts[request.rows.split] = split.plan.account
        names[request.rows.split] = [output.name for output in split.outputs]
    tokenizer = documents.load_tokenizer().with_tokens(split.added_tokens)
    outputs += hdf5.tokenizer_outputs(tokenizer)

    key = digest(
        _VERSION,
        documents.fingerprint,
        [non_defaults(options.rows), non_defaults(options.per_document)],
        held_out,
        settings.shuffle,
        [output.name for output in outputs],
        plan_keys,
    )
    splits_key = digest(
        documents.fingerprint, held_out, settings.format, options.per_document.split_by
    )
    splits = Splits(splits_key, names, dict.fromkeys(names, key)) if held_out else None
    out = Path(settings.out).expanduser().absolute()
    result = write_export(out, key, outputs, settings.workers, console, splits)
    result |= {"format": settings.format, "vocab_size": tokenizer.info.vocab_size}
    _print_summary(result, accounts, documents, console)
    return result | {"splits": msgspec.to_builtins(accounts)}


def _validation_fraction(documents: Documents, options: ExportOptions) -> float | None:
    """Return the share of the documents to hold out, or None if nothing calls for a split."""
    rows = options.rows
    if "validation_fraction" in options.given and rows.validation_fraction is not None:
        return rows.validation_fraction
    format = FORMATS[options.export.format]
    usual = usual_validation_fraction(len(documents))
    if not format.needs_validation:
        return None if rows.split == "all" else usual
    # Content decides which documents are held out, and in a small corpus 1% may hit none.
    by_prompt = options.per_document.split_by == "prompt"
    lowest = lowest_draw([documents], by_prompt) / 2**64 if len(documents) <= _LOOKED_AT else 0
    fraction = usual
    while fraction <= lowest:
        fraction *= 2
    return fraction if fraction < _LARGEST_USUAL_FRACTION else usual


def _split_requests(
    documents: Documents, options: ExportOptions, held_out: float | None
) -> list[SplitRequest]:
    settings, rows = options.export, options.rows
    splits = ["train", "validation"] if held_out and rows.split == "all" else [rows.split]
    return [
        SplitRequest(
            documents,
            rows=changed(rows, split=split, validation_fraction=held_out or 0),
            per_document=options.per_document,
            shuffle=settings.shuffle,
            shard_tokens=settings.shard_tokens or FORMATS[settings.format].shard_tokens,
            folder=f"{split}/" if held_out else "",
        )
        for split in splits
    ]


def _print_summary(
    result: dict[str, Any], accounts: dict[str, Account], documents: Documents, console: Console
) -> None:
    verb = "Exported to" if result["files_written"] else "Up to date:"
    files = plural(len(result["files"]), "file")
    size = format_size(result["stored_bytes"])
    console.say(f"{verb} {display_path(result['out'])}: {files}, {size}.")
    for split, account in accounts.items():
        # The account counts the two sides of a preference pair as two rows.
        count = account.rows // 2 if documents.holds["pairs"] else account.rows
        items = plural(count, FORMATS[result["format"]].unit)
        name = "" if split == "all" else f"{split}: "
        losses = f"; {account.losses()}" if account.losses() else ""
        console.say(f"  {name}{items}, {plural(account.filled, 'token')}{losses}.")


def _refuse_what_is_lost(documents: Documents, options: ExportOptions, console: Console) -> None:
    format, holds, info = options.export.format, documents.holds, documents.tokenizer
    kinds = {"pairs": "preference pairs", "images": "images", "examples": "a loss mask"}
    if format not in ("hdf5", "parquet") and (kind := next(filter(holds.get, kinds), None)):
        raise CorpusmillError(
            f"{documents.folder} has {kinds[kind]}, which {format} cannot hold. "
            "Use --format parquet or hdf5."
        )
    if format == "nanogpt" and info.vocab_size > 1 << 16:
        raise CorpusmillError(
            f"The tokenizer {info.name} has ids up to {info.vocab_size - 1:,}, and nanogpt holds "
            "none above 65,535. Use --format megatron."
        )
    if format == "nanogpt" and info.vocab_size > _NANOGPT_VOCABULARY:
        console.warn(
            f"nanoGPT assumes {_NANOGPT_VOCABULARY:,} tokens, and this tokenizer has "
            f"{info.vocab_size:,}. Set `vocab_size` to that in its train.py."
        )
    if format == "llmc" and info.vocab_size > 1 << 16:
        console.warn(
            "ids above 65,535 need llm.c's format for Llama 3, which only its train_llama3.py "
            "reads. The C loader refuses these files."
        )
    given = non_defaults(options.rows) | non_defaults(options.per_document)
    given = {name: v for name, v in given.items() if v not in ("causal", "concat")}
    if format in STREAMS and (unused := sorted(given.keys() - _OF_STREAMS)):
        raise CorpusmillError(
            f"{format} holds whole documents, of which its trainer makes the rows, so "
            f"{flag(unused[0])} does not apply. Leave it out, or use --format parquet."
        )
    if format in STREAMS and "seq_len" in given:
        console.say(f"{format} holds whole documents, so --seq-len changes nothing.")
    if format == "sagemaker":
        if given.get("objective") == "mlm" or given.keys() & {"packing", "gap"}:
            raise CorpusmillError(
                "sagemaker has no labels, and its trainer learns from padding too. Leave out "
                "--objective mlm, --packing and --gap, or use --format parquet."
            )
        if info.vocab_size != _SAGEMAKER_VOCABULARY:
            console.warn(f"SageMaker's example assumes 50,257 tokens. Give it {info.vocab_size}.")
    if format == "hdf5" and "gap" in given:
        raise CorpusmillError("hdf5 cannot mark padding between documents. Leave out --gap.")
