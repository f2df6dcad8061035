"""The `cerebras` command: prepare each subset, lay out each split of it, and write the files."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from corpusmill._base import machine
from corpusmill._base.arrays import Ints
from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.executor import Executor
from corpusmill._base.files import cache_folder, display_path
from corpusmill._base.hashing import digest
from corpusmill._base.ownership import EXPORT_MARKER, refuse_foreign, refuse_part_of_run
from corpusmill._base.settings import changed
from corpusmill._base.units import format_size, plural
from corpusmill._export import hdf5
from corpusmill._export.outputs import Counts, Output, slices
from corpusmill._export.writing import write_export
from corpusmill._integrations.modelzoo.config import Config, read_config
from corpusmill._integrations.modelzoo.inputs import InputSubset, subsets_of
from corpusmill._integrations.modelzoo.modes import SampleSpec, check_mode, sample_spec
from corpusmill._integrations.modelzoo.settings import CerebrasOptions
from corpusmill._integrations.modelzoo.shape_settings import (
    ModelZooSettings,
    recorded_sections,
    shape_settings_of,
)
from corpusmill._integrations.modelzoo.shaper import ModelZooShape
from corpusmill._integrations.modelzoo.splits import OutputSplit, splits_of
from corpusmill._integrations.modelzoo.tokenizer import configured_tokenizer
from corpusmill._prepare.command import ensure_corpus
from corpusmill._prepare.request import CorpusSpec
from corpusmill._read.sources import paths_of
from corpusmill._rows.plan import key_of
from corpusmill._rows.planning import FLAG_BITS
from corpusmill._rows.source import RowSource
from corpusmill._store.documents import Documents

_VERSION = 1  # Raise this when the same configuration would give other files.
_BYTES_PER_POSITION = 12  # A sample usually has three features of int32.
# These are ModelZoo's names for the four numbers in `Note.sizes`.
_SIZE_COUNTERS = (
    "raw_chars_count",
    "raw_bytes_count",
    "normalized_chars_count",
    "normalized_bytes_count",
)


@dataclass
class _Folder:
    """What one split of one subset is to write, and what the user is told of it."""

    name: str
    outputs: list[Output]
    key: list[Any]  # This holds all that decides the folder's samples.
    report: dict[str, Any]  # This is the folder's entry in the result.
    losses: str


def cerebras(options: CerebrasOptions, console: Console, executor: Executor) -> dict[str, Any]:
    """Run a configuration, and return the result for `--json`."""
    with explain_os_errors(options.cerebras.config):
        config = read_config(options.cerebras.config)
        out = Path(config.setup.output_dir).expanduser().absolute()
        refuse_part_of_run(out, "setup.output_dir")
        if splits_dir := config.setup.data_splits_dir:
            refuse_part_of_run(Path(splits_dir).absolute(), "setup.data_splits_dir")
        refuse_foreign(out, EXPORT_MARKER, "an export of corpusmill's", "setup.output_dir")
        splits = splits_of(config)
        job = _Job(config, options, console, executor)
        folders = [
            job.describe_folder(subset, split)
            for subset in subsets_of(config, console)
            for split in splits
        ]
    if config.setup.mode != "custom":
        for ignored in sorted(config.ignored_keys):
            console.warn(f"{ignored} has no effect, as in ModelZoo.")
    by_name = {folder.name: folder for folder in folders}
    if not any(folder.report["rows"] for folder in folders):
        losses = "; ".join(folder.losses for folder in by_name.values())
        raise CorpusmillError(
            f"{config.path} gives no row: {losses}. Check max_seq_length, min_sequence_len, "
            "num_patches, and that the hook's turns have text to train on."
        )

    outputs = [output for folder in folders for output in folder.outputs]
    outputs += hdf5.tokenizer_outputs(job.tokenizer.tokenizer)
    key = digest(_VERSION, [folder.key for folder in folders], [output.name for output in outputs])
    result = write_export(out, key, outputs, config.setup.processes, console)
    _print_summary(result, list(by_name.values()), console)
    reports = {name: folder.report for name, folder in by_name.items()}
    return result | {"documents_tokenized": job.documents_tokenized, "outputs": reports}


def _print_summary(result: dict[str, Any], folders: list[_Folder], console: Console) -> None:
    verb = "Wrote" if result["files_written"] else "Up to date:"
    files = plural(len(result["files"]), "file")
    size = format_size(result["stored_bytes"])
    console.say(f"{verb} {display_path(result['out'])}: {files}, {size}.")
    for folder in folders:
        rows, seq_len = folder.report["rows"], folder.report["max_seq_length"]
        losses = f"; {folder.losses}" if folder.losses else ""
        line = f"{folder.name or './'}: {plural(rows, 'row')} of {seq_len:,}{losses}."
        if rows:
            console.say(f"  {line}")
        else:
            console.warn(line)


class _Job:
    """Prepares the corpora that a configuration needs, each once, and describes their files."""

    def __init__(
        self, config: Config, options: CerebrasOptions, console: Console, executor: Executor
    ) -> None:
        self._config = config
        self._options = options
        self._console = console
        self._executor = executor
        self._corpora: dict[str, Documents] = {}
        self.documents_tokenized = 0
        self.tokenizer = configured_tokenizer(config)
        check_mode(config, self.tokenizer)

    def describe_folder(self, subset: InputSubset, split: OutputSplit) -> _Folder:
        processing, seq_len = self._config.processing, split.seq_len
        name = f"{subset.name}/{split.folder}" if subset.name else split.folder
        settings = shape_settings_of(self._config, self.tokenizer, seq_len)
        spec, source, count = self._lay_out(subset, split, settings)

        shuffle_seed = processing.shuffle_seed if processing.shuffle else None
        samples = hdf5.Samples(
            source,
            spec.format,
            seed=processing.seed,
            shuffle_seed=shuffle_seed,
            rows_per_sample=spec.rows_per_sample,
            count=count,
        )
        # ModelZoo closes a file after a read chunk, whose rows take about three times its size.
        file_bytes = int(1024 * max(processing.write_chunk_size, 3 * processing.read_chunk_size))
        outputs = samples.outputs(name, file_bytes // (_BYTES_PER_POSITION * seq_len))

        account = msgspec.to_builtins(source.plan.account)
        lost = {
            "skipped": source.documents.manifest.counted("skipped"),
            "left_out": account["left_out"],
            "cut": account["cut"],
        }
        sections = recorded_sections(self._config, self.tokenizer, seq_len) | {"corpusmill": lost}
        counts = _document_counts(source, count * spec.rows_per_sample, settings, split)
        outputs.append(
            hdf5.data_params_output(name, sections, spec.format.features, seq_len, counts)
        )
        rows_key = [source.documents.fingerprint, source.plan.key, key_of(spec.format)]
        return _Folder(
            name,
            outputs,
            key=[*rows_key, processing.seed, shuffle_seed, count],
            report={"rows": count, "max_seq_length": seq_len} | lost,
            losses=source.plan.account.losses() or ("" if count else "no record fell into it"),
        )

    def _lay_out(
        self, subset: InputSubset, split: OutputSplit, settings: ModelZooSettings
    ) -> tuple[SampleSpec, RowSource, int]:
        """Return a split's spec and rows, and how many samples lie within `token_limit`.

        Only as much is tokenized as the limit needs. If dropped records or other splits leave this
        one short of it, twice as much is prepared, which reuses the chunks that are there.
        """
        token_limit = tokens_wanted = self._config.processing.token_limit
        while True:
            documents = self._prepare(subset, settings, tokens_wanted)
            spec = sample_spec(self._config, self.tokenizer, settings, documents, split)
            source = RowSource(documents, spec.layout, self.tokenizer.pad_id)
            available = len(source) // spec.rows_per_sample
            if not token_limit or not tokens_wanted:
                return spec, source, available
            needed = -(-token_limit // split.seq_len)  # ModelZoo counts padding towards the limit.
            count = _through_last_document(source, spec.rows_per_sample, needed)
            is_input_exhausted = documents.tokens < tokens_wanted
            if count < available or is_input_exhausted:
                return spec, source, count
            tokens_wanted = 2 * documents.tokens

    def _prepare(
        self, subset: InputSubset, settings: ModelZooSettings, tokens_wanted: int | None
    ) -> Documents:
        key = digest(subset.name, settings, tokens_wanted)
        if key not in self._corpora:
            spec = self._corpus_spec(subset, ModelZooShape(settings), tokens_wanted)
            folder, manifest, report = ensure_corpus(spec, self._executor, self._console)
            self.documents_tokenized += report["documents_tokenized"]
            self._corpora[key] = Documents(folder, manifest)
        return self._corpora[key]

    def _corpus_spec(
        self, subset: InputSubset, shape: ModelZooShape, token_limit: int | None
    ) -> CorpusSpec:
        """Combine the flags with the configuration's keys. A flag wins."""
        flags, ram_fraction = self._options, self._config.processing.fraction_of_RAM_alloted
        memory = flags.job.memory
        if not memory:
            memory = int(ram_fraction * machine.memory()) if ram_fraction else None
        workers = None if flags.job.ray else self._config.setup.processes or None
        return CorpusSpec(
            inputs=subset.inputs,
            out=str(self._corpus_folder(subset)),
            tokenizer=self.tokenizer.tokenizer,
            shape=shape,
            read=changed(flags.read, document_per="line"),
            job=changed(flags.job, workers=workers, memory=memory),
            parses_special_tokens=flags.tokenize.special_tokens == "parse",
            engine=flags.tokenize.engine,
            token_limit=token_limit,
        )

    def _corpus_folder(self, subset: InputSubset) -> Path:
        """Name the folder after where the inputs lie, so that a later call finds it again."""
        setup = self._config.setup
        source = str(setup.data.get("source") or "listed")
        name = re.sub(r"[^\w-]+", "-", f"cerebras-{Path(source, subset.name).name}")[:40]
        first_input_folder = paths_of(subset.inputs)[0].rpartition("/")[0]
        location = digest(str(Path(source).absolute()), subset.name, first_input_folder)
        root = Path(setup.data_splits_dir) if setup.data_splits_dir else cache_folder() / "corpora"
        return root / f"{name}-{location[:12]}"


def _documents_in(source: RowSource, first_row: int, stop_row: int) -> Ints:
    """Return the document of each piece in these rows."""
    return np.asarray(source.plan.pieces(first_row, stop_row)[0]["source"] >> FLAG_BITS)


def _through_last_document(source: RowSource, rows_per_sample: int, count: int) -> int:
    """Extend a count of samples to the end of its last document, which is where ModelZoo stops."""
    available = len(source) // rows_per_sample
    if count >= available:
        return available

    def documents_of(sample: int) -> Ints:
        return _documents_in(source, sample * rows_per_sample, sample * rows_per_sample + 1)

    last_document = documents_of(count - 1)[-1]
    while count < available and documents_of(count)[0] == last_document:
        count += 1
    return count


def _document_counts(
    source: RowSource, rows: int, settings: ModelZooSettings, split: OutputSplit
) -> Counts:
    """Return the counters that go by documents, which ModelZoo calls files, for the first rows."""
    documents = source.documents
    # A skipped record belongs to no split, so it counts only where there are none.
    skipped = {} if split.shares else documents.manifest.counted("skipped")
    if settings.token_generator:  # The generator itself counts the records that gave rows.
        without_rows = skipped.get("no-rows", 0)
        return Counter(processed_files=without_rows, discarded_files=without_rows)

    is_used = np.zeros(len(documents), bool)
    for batch in slices(range(rows), 1 << 16):
        is_used[_documents_in(source, batch.start, batch.stop)] = True
    # Under a token limit, the documents after the last one that is used were never processed.
    stop = len(documents) if rows == len(source) else int(np.flatnonzero(is_used)[-1]) + 1

    counts: Counts = Counter()
    for table in documents.tables(1 << 14):
        if table.numbers[0] >= stop:
            break
        is_processed = table.numbers < stop
        for share in split.shares:
            is_processed &= share.holds(table.digests)
        notes = documents.notes(int(table.numbers[0]), int(table.numbers[-1]) + 1)
        sizes = np.array([note.sizes for note in notes])[is_processed].sum(axis=0).tolist()
        counts.update(dict(zip(_SIZE_COUNTERS, sizes, strict=True)))
        counts["processed_files"] += int(is_processed.sum())
    counts["successful_files"] = int(is_used.sum())
    counts["discarded_files"] = counts["processed_files"] - counts["successful_files"]
    if settings.mode == "finetuning":
        counts["raw_docs_skipped"] = sum(skipped.values())
        counts["total_raw_docs"] = counts["processed_files"] + counts["raw_docs_skipped"]
    return counts
