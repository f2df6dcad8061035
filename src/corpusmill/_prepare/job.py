"""One pass of `prepare`: scan the sources, reuse the chunks that exist, and have the rest made."""

import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from corpusmill._base.console import Console, Update
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import MB, first_few, format_size, plural
from corpusmill._prepare.assembly import Assembly
from corpusmill._prepare.budget import MemoryBudget
from corpusmill._prepare.cache import ChunkCache
from corpusmill._prepare.changes import Changes
from corpusmill._prepare.chunking import ChunkInput
from corpusmill._prepare.encoding import WorkerSetup
from corpusmill._prepare.pool import Events, Outcome, PoolContext, PoolFactory
from corpusmill._prepare.request import Request
from corpusmill._prepare.scan import GroupStart, Scan
from corpusmill._prepare.worker import Failed
from corpusmill._read.settings import FirstReading
from corpusmill._read.sources import Source
from corpusmill._read.text_field import TextFieldCheck


class WrongEngineError(Exception):
    """A fast engine was caught giving wrong ids. Another pass redoes its chunks."""


class _Meter:
    """Counts the bytes of input that are dealt with, for the progress bar."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.chunks = 0
        self.scanned = self.done = self._reused = 0.0
        self.update: Update = lambda done, detail: None
        self._began = time.monotonic()

    def skip(self, size: int) -> None:
        """Count files that were not read, and so say nothing of the speed."""
        self.scanned += size
        self.done += size
        self._reused += size

    def advance(self, size: float) -> None:
        self.done += size
        speed = (self.done - self._reused) / MB / (time.monotonic() - self._began)
        self.update(self.done, f"{speed:.1f} MB/s" if self.total else plural(self.chunks, "chunk"))


class Job:
    """With `is_dry` it reads as usual but makes and writes nothing, as `explain` needs."""

    def __init__(
        self,
        request: Request,
        sources: list[Source],
        console: Console,
        pool: PoolFactory,
        is_dry: bool,
    ) -> None:
        self._request, self._console, self._is_dry = request, console, is_dry
        self.cache = ChunkCache(request, may_write=not is_dry)
        self.assembly = Assembly(request, self.cache)
        self._budget = MemoryBudget(request, sources, self.cache.allows_fast)
        self._scan = Scan(request, sources, self.cache)
        self._changes = Changes(request)
        self._text_fields = TextFieldCheck()
        self._meter = _Meter(sum(source.size for source in sources))
        setup = WorkerSetup(
            folder=str(request.folder.path),
            tokenizer=request.tokenizer,
            shape=request.shape,
            parse_special=request.tokenize.special_tokens == "parse",
            fast=self._budget.is_fast,
            record_limit=request.read.record_limit,
            kept_fields=request.wanted.kept,
            trains_spaced_eos=not isinstance(request.read, FirstReading),
        )
        self._pool = pool(PoolContext(request, setup, self._budget, console, self._meter.advance))
        self._last_source = sources[-1].path
        self._file_bytes: dict[str, int] = {}  # It has an entry for each chunk under way.
        self._notes_told: set[str] = set()
        self._has_checked_disk = False
        self.chunks_to_do = self.documents_tokenized = 0

    @property
    def chunks(self) -> int:
        return self._meter.chunks

    def run(self) -> None:
        title, meter = "Reading" if self._is_dry else "Preparing", self._meter
        with self._console.progress(title, meter.total or None) as meter.update:
            try:
                self._offer_large_files()
                self._go_through_groups()
                self._handle(self._pool.drain())
                self.assembly.trim()
            except CorpusmillError:
                with suppress(CorpusmillError, WrongEngineError):
                    self._handle(self._pool.drain())  # The chunks under way are work to keep.
                raise
            finally:
                self._pool.close()

    def _offer_large_files(self) -> None:
        if self._pool.reads_files and not self._request.token_limit:
            files = self._scan.unread_large_files()
            # One file is better read here, where a killed call can go on in its middle.
            if len(files) > 1:
                self._pool.read_ahead(files)

    def _go_through_groups(self) -> None:
        for start in self._scan.groups():
            self._meter.chunks += len(start.group.entries)
            self._meter.skip(start.reused_bytes)
            self._changes.see_entries(start.group)
            self.assembly.begin(start.group)
            if self.assembly.has_enough:
                return
            for chunk_input in self._read(start):
                self._add(chunk_input)
                if self.assembly.has_enough:
                    return

    def _read(self, start: GroupStart) -> Iterable[ChunkInput]:
        """Read a group's files, unless an earlier call or the pool has done so."""
        group, resume, sources, is_large = start
        if not sources:
            return ()
        if not group.inputs:
            self._handle(self._pool.wait_for_file(sources[0]))
            if taken := self._pool.take_file(sources[0]):
                read, chunk_inputs = taken
                group.inputs, group.closed = read.inputs, read.closed
                return chunk_inputs
        return self._request.chunker.read(sources, group, resume, is_large)

    def _add(self, chunk_input: ChunkInput) -> None:
        """Give a chunk the next slot in the corpus's list of chunks."""
        for found in chunk_input.text_fields:
            self._text_fields.see(found)
        self._meter.chunks += 1
        self._meter.scanned += chunk_input.file_bytes
        self._changes.see_chunk_input(self.assembly.file_groups[-1], chunk_input)
        self.assembly.expect(chunk_input)
        if chunk_input.blocks:  # One that the pool read was dealt with when it arrived.
            self._find_or_submit(chunk_input)
        self._handle(self._pool.poll())
        self.assembly.place_finished()
        if self.chunks_to_do and not self._is_dry:
            self.assembly.save_progress()

    def _handle(self, events: Events) -> None:
        for event in events:
            if isinstance(event, Outcome):
                self._take(event)
            else:
                self._find_or_submit(event)

    def _find_or_submit(self, chunk_input: ChunkInput) -> None:
        chunks, key = self.assembly.chunks, chunk_input.key
        is_new = key not in chunks
        if is_new:
            chunks[key] = self.cache.find(key)
        is_to_do = is_new and chunks[key] is None
        self.chunks_to_do += is_to_do
        if is_to_do and not self._is_dry:
            self._submit(chunk_input)
        else:
            self._meter.advance(chunk_input.file_bytes)

    def _submit(self, chunk_input: ChunkInput) -> None:
        is_last = chunk_input.last_of == self._last_source
        if self.chunks_to_do == 1 and not is_last:
            self._announce()
            unread = int(self._meter.total - self._meter.scanned)
            self._pool.start(2 + unread // max(chunk_input.file_bytes, 1))
        self._file_bytes[chunk_input.key] = chunk_input.file_bytes
        self._handle(self._pool.submit(chunk_input, is_last))

    def _announce(self) -> None:
        """Say early why the job has work to do, and why it has few workers."""
        budget = self._budget
        if budget.workers < budget.wanted_workers and self._pool.is_on_this_machine:
            workers = plural(budget.workers, "worker")
            self._console.say(f"Using {workers}, not {budget.wanted_workers}, to fit --memory.")
        for reason in self._changes.settings():
            self._console.say(f"Tokenizing again, because {reason}.")

    def _take(self, outcome: Outcome) -> None:
        key, reply = outcome
        if isinstance(reply, Failed):
            if not reply.wrong_engine:
                raise CorpusmillError(reply.message)
            self.cache.distrust(reply.wrong_engine)
            raise WrongEngineError(f"{reply.wrong_engine} gave wrong ids: {reply.message}")
        chunk = self.assembly.chunks[key] = self.cache.add(reply.written)
        self.documents_tokenized += chunk.info.documents
        if reply.note and reply.note not in self._notes_told:
            self._notes_told.add(reply.note)
            self._console.say(reply.note)
        self._check_disk(chunk.size, self._file_bytes.pop(key))
        self.assembly.place_finished()
        self.assembly.save_progress()

    def _check_disk(self, chunk_size: int, file_bytes: int) -> None:
        """Warn of a disk that is too small. The first chunk tells how large the rest will be."""
        path = self._request.folder.path
        if file_bytes and not self._has_checked_disk and isinstance(path, Path):
            self._has_checked_disk = True
            needed = chunk_size / file_bytes * (self._meter.total - self._meter.done)
            if needed > (free := shutil.disk_usage(path).free):
                self._console.warn(
                    f"the rest of the corpus needs about {format_size(needed)}, and its disk has "
                    f"{format_size(free)} free. Make room, or choose another --out. "
                    "If the disk fills up, finished work is kept."
                )

    def reasons(self) -> list[str]:
        """Say why this pass had anything to do."""
        request, cache = self._request, self.cache
        reasons = self._changes.settings() + self._changes.files()
        if request.earlier is None:
            if request.folder.manifest.exists():
                reasons.append("the manifest is damaged")
            elif self.chunks > self.chunks_to_do + len(cache.borrowed) and cache.had_chunks:
                reasons.append("an earlier call was stopped before the end")
            else:
                reasons.append(f"there is no corpus at {request.folder} yet")
        if cache.damaged:
            reasons.append(f"{plural(len(cache.damaged), 'chunk')} missing or damaged")
        if cache.changed_image and self.chunks_to_do:
            reasons.append(f"images came or went, such as {cache.changed_image}")
        if cache.refused_engines and self.chunks_to_do:
            why = "was caught giving wrong ids"
            why = "is ruled out by --engine reference" if request.tokenize.engine != "auto" else why
            reasons.append(f"{first_few(sorted(cache.refused_engines))} made the chunks and {why}")
        if cache.borrowed:
            others = first_few(sorted(set(cache.borrowed.values())))
            reasons.append(f"{plural(len(cache.borrowed), 'chunk')} found in {others}")
        groups = request.earlier.file_groups if request.earlier and request.is_as_earlier() else ()
        stamps = (stamp for group in groups for stamp in group.inputs)
        if self.chunks_to_do and not all(map(request.was_read_as_now, stamps)):
            reasons.append("an earlier release read the files, and this one corrects some records")
        if self.chunks_to_do and not reasons:
            reasons.append("the files' records are grouped into other chunks than before")
        if reasons:
            reasons[-1] += f"; {self.chunks_to_do:,} of {plural(self.chunks, 'chunk')} to do"
        return reasons
