"""One pass of `prepare`: scan the sources, reuse what exists, and have the rest tokenized."""

import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from corpusmill._base.console import Console, Update
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.processes import Process
from corpusmill._base.units import MB, format_size, plural, some
from corpusmill._prepare.assembly import Assembly
from corpusmill._prepare.budget import Budget
from corpusmill._prepare.changes import Changes
from corpusmill._prepare.cutting import Draft
from corpusmill._prepare.mill import Setup
from corpusmill._prepare.pool import Pool
from corpusmill._prepare.request import Request
from corpusmill._prepare.scan import Begun, Scan
from corpusmill._prepare.stock import Stock
from corpusmill._prepare.worker import Failed, Made
from corpusmill._read.sources import Source

if TYPE_CHECKING:
    from corpusmill._prepare.cluster.pool import RayPool


class WrongEngineError(Exception):
    """A fast engine was caught giving wrong ids. Another pass redoes its chunks."""


class Job:
    def __init__(
        self,
        request: Request,
        sources: list[Source],
        console: Console,
        is_dry: bool,
        early: list[Process],
    ) -> None:
        self._request, self._console, self._is_dry = request, console, is_dry
        self.stock = Stock(request, may_write=not is_dry)
        self.assembly = Assembly(request, self.stock)
        self._budget = Budget(request, sources, self.stock.allows_fast)
        self._scan = Scan(request, sources, self.stock)
        self._changes = Changes(request)
        setup = Setup(
            folder=str(request.folder.path),
            tokenizer=request.tokenizer.info,
            tokenizer_json=request.tokenizer.json,
            tokenizer_config=request.tokenizer.config,
            shape=request.shape,
            cerebras=request.translated.shape if request.translated else None,
            image_dir=request.image_dir or "",
            parse_special=request.encode.special_tokens == "parse",
            fast=self._budget.is_fast,
            record_limit=request.read.limit,
        )
        self._pool: Pool | RayPool
        if request.job.ray and not is_dry:
            from corpusmill._prepare.cluster import pool

            self._pool = pool.RayPool(
                request, setup, self._budget, console, self._provide, self._end
            )
            # One file is better read here, where a killed call can go on in its middle.
            wants_all = not (request.translated and request.translated.enough)
            if wants_all and len(files := self._scan.unread_large_files()) > 1:
                self._pool.read(files)
        else:
            self._pool = Pool(setup, self._budget, early, self._advance, self._end)
        self._last_source = sources[-1].path
        self._size = sum(source.size for source in sources)
        self._scanned = self._done = self._spared = 0.0
        self._weights: dict[str, int] = {}
        self._said: set[str] = set()
        self._began = time.monotonic()
        self._update: Update = lambda done, detail: None
        self.chunks = self.chunks_to_do = self.documents_tokenized = 0

    def run(self) -> None:
        title = "Reading" if self._is_dry else "Preparing"
        with self._console.progress(title, self._size or None) as self._update:
            try:
                for event in self._scan.events(self._pool.drafted):
                    if isinstance(event, Begun):
                        self._begin(event)
                    else:
                        self._cut(event)
                    if self.assembly.has_enough:
                        break
                self._pool.drain()
                self.assembly.trim()
            except CorpusmillError:
                with suppress(CorpusmillError, WrongEngineError):
                    self._pool.drain()  # chunks under way are work to keep
                raise
            finally:
                self._pool.close()

    def _begin(self, begun: Begun) -> None:
        self.chunks += len(begun.stretch.entries)
        self._scanned += begun.spared
        self._done += begun.spared
        self._spared += begun.spared
        self._changes.see_entries(begun.stretch)
        self.assembly.begin(begun.stretch)

    def _cut(self, draft: Draft) -> None:
        self.chunks += 1
        self._scanned += draft.weight
        self._changes.see_draft(self.assembly.stretches[-1], draft)
        self.assembly.expect(draft)
        if draft.blocks:  # else a cluster has read it, and it was provided then
            self._provide(draft)
        self._pool.poll()
        self.assembly.settle()
        if self.chunks_to_do and not self._is_dry:
            self.assembly.note_progress()

    def _provide(self, draft: Draft) -> None:
        """Find the draft's chunk, or have it made."""
        chunks = self.assembly.chunks
        is_new = draft.key not in chunks
        if is_new:
            chunks[draft.key] = self.stock.find(draft.key)
        is_to_do = is_new and chunks[draft.key] is None
        self.chunks_to_do += is_to_do
        if is_to_do and not self._is_dry:
            self._submit(draft)
        else:
            self._advance(draft.weight)

    def _submit(self, draft: Draft) -> None:
        is_last = draft.ends == self._last_source
        if self.chunks_to_do == 1 and not is_last:
            budget = self._budget
            if budget.workers < budget.wanted and self._request.job.ray in (None, "local"):
                workers = plural(budget.workers, "worker")
                self._console.say(f"Using {workers}, not {budget.wanted}, to fit --memory.")
            # Waiting for the end of a long job would be too late to say why it runs.
            for reason in self._changes.settings():
                self._console.say(f"Tokenizing again, because {reason}.")
            self._pool.start(2 + int(self._size - self._scanned) // max(draft.weight, 1))
        self._weights[draft.key] = draft.weight
        self._pool.submit(draft, is_last)

    def _advance(self, weight: float) -> None:
        self._done += weight
        speed = (self._done - self._spared) / MB / (time.monotonic() - self._began)
        detail = f"{speed:.1f} MB/s" if self._size else plural(self.chunks, "chunk")
        self._update(self._done, detail)

    def _end(self, key: str, reply: Made | Failed) -> None:
        if isinstance(reply, Failed):
            if not reply.wrong_engine:
                raise CorpusmillError(reply.message)
            self.stock.distrust(reply.wrong_engine)
            raise WrongEngineError(f"{reply.wrong_engine} gave wrong ids: {reply.message}")
        chunk = self.assembly.chunks[key] = self.stock.add(reply.written)
        self.documents_tokenized += chunk.info.documents
        if reply.note and reply.note not in self._said:
            self._said.add(reply.note)
            self._console.say(reply.note)
        self._watch_disk(chunk.size, self._weights.pop(key))
        self.assembly.settle()
        self.assembly.note_progress()

    def _watch_disk(self, size: int, weight: int) -> None:
        """The first chunk tells how large the rest will be."""
        path = self._request.folder.path
        if weight and "disk" not in self._said and isinstance(path, Path):
            self._said.add("disk")
            needed = size / weight * (self._size - self._done)
            if needed > (free := shutil.disk_usage(path).free):
                self._console.warn(
                    f"the rest of the corpus needs about {format_size(needed)}, and its disk has "
                    f"{format_size(free)} free. Make room, or choose another --out. "
                    "If the disk fills up, finished work is kept."
                )

    def reasons(self) -> list[str]:
        """Why this pass had anything to do."""
        request, stock = self._request, self.stock
        reasons = self._changes.settings() + self._changes.files()
        if request.earlier is None:
            if request.folder.manifest.exists():
                reasons.append("the manifest is damaged")
            elif self.chunks > self.chunks_to_do + len(stock.borrowed) and stock.had_chunks:
                reasons.append("an earlier call was stopped before the end")
            else:
                reasons.append(f"there is no corpus at {request.folder} yet")
        if stock.damaged:
            reasons.append(f"{plural(len(stock.damaged), 'chunk')} missing or damaged")
        if stock.other_images and self.chunks_to_do:
            reasons.append(f"images came or went, such as {stock.other_images}")
        if stock.passed_over_engines and self.chunks_to_do:
            why = "was caught giving wrong ids"
            why = "is ruled out by --engine reference" if request.encode.engine != "auto" else why
            reasons.append(f"{some(sorted(stock.passed_over_engines))} made the chunks and {why}")
        if stock.borrowed:
            others = some(sorted(set(stock.borrowed.values())))
            reasons.append(f"{plural(len(stock.borrowed), 'chunk')} found in {others}")
        if self.chunks_to_do and not reasons:
            reasons.append("the files' records are grouped into other chunks than before")
        if reasons:
            reasons[-1] += f"; {self.chunks_to_do:,} of {plural(self.chunks, 'chunk')} to do"
        return reasons
