"""`cerebras`: prepare each subset, lay out each portion of it, and write the HDF5 files."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from corpusmill._base import machine
from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.files import cache_folder, display_path
from corpusmill._base.hashing import digest
from corpusmill._base.ownership import EXPORT_MARKER, refuse_foreign
from corpusmill._base.settings import changed
from corpusmill._base.units import format_size, plural
from corpusmill._export import hdf5
from corpusmill._export.outputs import Counts, Output
from corpusmill._export.writing import write_export
from corpusmill._modelzoo import modes
from corpusmill._modelzoo.config import Config, read_config
from corpusmill._modelzoo.forms import form_key
from corpusmill._modelzoo.inputs import subsets_of
from corpusmill._modelzoo.settings import CerebrasOptions
from corpusmill._modelzoo.shape.settings import ModelZooSettings
from corpusmill._modelzoo.shape.shaper import ModelZooShape
from corpusmill._modelzoo.splits import Portion, portions_of
from corpusmill._modelzoo.tokenizer import vocabulary_of
from corpusmill._modelzoo.translate import sections_of, shape_of
from corpusmill._prepare import command
from corpusmill._prepare.pool import PoolFactory
from corpusmill._prepare.request import CustomShape
from corpusmill._prepare.settings import PrepareOptions
from corpusmill._read.sources import Inputs, paths_of
from corpusmill._rows.planning import FLAG_BITS
from corpusmill._rows.selection import Selection
from corpusmill._rows.source import RowSource
from corpusmill._shape.settings import ShapeSettings
from corpusmill._store.documents import Documents

_FORMAT = 1  # raised when the same configuration would give other files
_SIZES = ("raw_chars_count", "raw_bytes_count", "normalized_chars_count", "normalized_bytes_count")
_BYTES_A_POSITION = 12


def cerebras(options: CerebrasOptions, console: Console, pool: PoolFactory) -> dict[str, Any]:
    with explain_os_errors(options.cerebras.config):
        config = read_config(options.cerebras.config)
        out = Path(config.setup.output_dir).expanduser().absolute()
        refuse_foreign(out, EXPORT_MARKER, "an export of corpusmill's", "setup.output_dir")
        portions, job = portions_of(config), _Job(config, options, console, pool)
        for subset, inputs in subsets_of(config, console):
            for portion in portions:
                job.add(subset, inputs, portion)
    for key in sorted(config.ignored if config.setup.mode != "custom" else ()):
        console.warn(f"{key} has no effect, as in ModelZoo.")
    if not any(output["rows"] for output in job.outputs.values()):
        losses = "; ".join(filter(None, job.losses.values()))
        raise CorpusmillError(
            f"{config.path} gives no row: {losses}. Check max_seq_length, min_sequence_len, "
            "num_patches, and that the hook's turns have text to train on."
        )
    parts = job.parts + hdf5.tokenizer_parts(job.vocabulary.tokenizer)
    key = digest(_FORMAT, job.keys, [part.name for part in parts])
    result = write_export(out, key, parts, config.setup.processes, console)
    verb = "Wrote" if result["files_written"] else "Up to date:"
    files = plural(len(result["files"]), "file")
    console.say(f"{verb} {display_path(out)}: {files}, {format_size(result['stored_bytes'])}.")
    for folder, output in job.outputs.items():
        rows = f"{plural(output['rows'], 'row')} of {output['max_seq_length']:,}"
        line = "; ".join(filter(None, (f"{folder or './'}: {rows}", job.losses[folder]))) + "."
        if output["rows"]:
            console.say(f"  {line}")
        else:
            console.warn(line)
    return result | {"documents_tokenized": job.documents_tokenized, "outputs": job.outputs}


class _Job:
    def __init__(
        self, config: Config, options: CerebrasOptions, console: Console, pool: PoolFactory
    ) -> None:
        self._config, self._options, self._console, self._pool = config, options, console, pool
        self.vocabulary = vocabulary_of(config)
        modes.check(config, self.vocabulary)
        self._prepared: dict[str, Documents] = {}
        self.parts: list[Output] = []
        self.keys: list[Any] = []
        self.outputs: dict[str, dict[str, Any]] = {}
        self.losses: dict[str, str] = {}
        self.documents_tokenized = 0

    def add(self, subset: str, inputs: Inputs, portion: Portion) -> None:
        config, processing, length = self._config, self._config.processing, portion.length
        shape = shape_of(config, self.vocabulary, length)
        # Only as much is tokenized as the limit needs, which dropped records can make more.
        enough = processing.token_limit
        while True:
            documents = self._corpus(subset, inputs, shape, enough)
            recipe = modes.Modes(config, self.vocabulary, shape, documents, length).recipe(
                Selection(portion.shares)
            )
            sheet = RowSource(documents, recipe.layout, self.vocabulary.pad)
            count = _within_limit(sheet, recipe.each, processing.token_limit, length)
            if not enough or documents.tokens < enough or count < len(sheet) // recipe.each:
                break
            enough = 2 * documents.tokens
        shuffle = processing.shuffle_seed if processing.shuffle else None
        samples = hdf5.Samples(sheet, recipe.form, processing.seed, shuffle, recipe.each, count)
        folder = (f"{subset}/" if subset else "") + portion.folder
        # ModelZoo closes a file after a read chunk, whose rows take about three times its size.
        size = 1024 * max(processing.write_chunk_size, 3 * processing.read_chunk_size)
        self.parts += samples.parts(folder, int(size) // (_BYTES_A_POSITION * length))
        rows_key = [documents.fingerprint, sheet.plan.key, form_key(recipe.form)]
        self.keys.append([*rows_key, processing.seed, shuffle, count])
        account = msgspec.to_builtins(sheet.plan.account)
        lost = {"skipped": documents.manifest.counted("skipped")} | {
            k: account[k] for k in ("left_out", "cut")
        }
        self.outputs[folder] = {"rows": count, "max_seq_length": length} | lost
        self.losses[folder] = sheet.plan.account.losses() or (
            "" if count else "no record fell into it"
        )
        sections = sections_of(config, self.vocabulary, length) | {"corpusmill": lost}
        known = _counters(sheet, count * recipe.each, shape, not portion.shares)
        self.parts.append(hdf5.data_params(folder, sections, recipe.form.features, length, known))

    def _corpus(
        self, subset: str, inputs: Inputs, shape: ModelZooSettings, enough: int | None
    ) -> Documents:
        if (key := digest(subset, shape, enough)) in self._prepared:
            return self._prepared[key]
        setup, share = self._config.setup, self._config.processing.fraction_of_RAM_alloted
        source = str(setup.data.get("source") or "listed")
        name = re.sub(r"[^\w-]+", "-", f"cerebras-{Path(source, subset).name}")[:40]
        place = digest(str(Path(source).absolute()), subset, paths_of(inputs)[0].rpartition("/")[0])
        root = Path(setup.data_splits_dir) if setup.data_splits_dir else cache_folder() / "corpora"
        given = self._options
        job = changed(
            given.job,
            out=str(root / f"{name}-{place[:12]}"),
            workers=None if given.job.ray else setup.processes or None,
            memory=given.job.memory or (share and int(share * machine.memory())),
        )
        read = changed(given.read, document_per="line")
        options = PrepareOptions(tokenize=given.tokenize, job=job, shape=ShapeSettings(), read=read)
        custom = CustomShape(ModelZooShape(shape), self.vocabulary.tokenizer, enough)
        folder, manifest, report = command.prepare(
            inputs, options, self._console, self._pool, custom
        )
        self.documents_tokenized += report["documents_tokenized"]
        return self._prepared.setdefault(key, Documents(folder, manifest))


def _within_limit(sheet: RowSource, each: int, limit: int | None, length: int) -> int:
    """Samples through the document with which they reach the limit, padding included."""
    count = len(sheet) // each
    if not limit or (kept := -(-limit // length)) >= count:
        return count

    def documents_in(sample: int) -> Any:
        return sheet.plan.pieces(sample * each, sample * each + 1)[0]["source"] >> FLAG_BITS

    last = documents_in(kept - 1)[-1]
    while kept < count and documents_in(kept)[0] == last:
        kept += 1
    return kept


def _counters(sheet: RowSource, rows: int, shape: ModelZooSettings, is_whole: bool) -> Counts:
    """Those that go by documents. Skipped records belong to no split."""
    counts: Counts = Counter()
    if shape.token_generator:  # it counts the records that gave rows itself
        without = sheet.documents.manifest.counted("skipped").get("no-rows", 0) * is_whole
        return Counter(processed_files=without, discarded_files=without)
    documents, used = sheet.documents, np.zeros(len(sheet.documents), bool)
    for first in range(0, rows, 1 << 16):
        used[sheet.plan.pieces(first, min(first + (1 << 16), rows))[0]["source"] >> FLAG_BITS] = (
            True
        )
    stop = len(used) if rows == len(sheet) else int(np.flatnonzero(used)[-1]) + 1
    for table in documents.tables(1 << 14):
        if table.numbers[0] < stop:
            notes = documents.notes(int(table.numbers[0]), int(table.numbers[-1]) + 1)
            is_ours = table.numbers < stop
            for share in sheet.layout.selection.shares:
                is_ours &= share.holds(table.digests)
            sizes = np.array([note.sizes for note in notes])[is_ours].sum(axis=0).tolist()
            counts.update(dict(zip(_SIZES, sizes, strict=True)), processed_files=int(is_ours.sum()))
    counts["successful_files"] = int(used.sum())
    counts["discarded_files"] = counts["processed_files"] - counts["successful_files"]
    if shape.mode == "finetuning":
        skipped = sum(documents.manifest.counted("skipped").values()) * is_whole
        counts.update(total_raw_docs=counts["processed_files"] + skipped, raw_docs_skipped=skipped)
    return counts
