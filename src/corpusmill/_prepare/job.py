"""One pass of `prepare`: scan the sources, reuse the chunks that exist, and have the rest made."""

import shutil
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path

from corpusmill._base.console import Console, Update
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.executor import Cluster, Executor, LocalExecutor, Memory, take_each
from corpusmill._base.units import MB, first_few, format_size, plural
from corpusmill._prepare.assembly import Assembly
from corpusmill._prepare.budget import MemoryBudget
from corpusmill._prepare.cache import ChunkCache
from corpusmill._prepare.changes import Changes
from corpusmill._prepare.chunking import ChunkInput
from corpusmill._prepare.head_start import WORKER
from corpusmill._prepare.nodes import NodeContract, NodeReading, read_on_node, witness_in
from corpusmill._prepare.request import Request
from corpusmill._prepare.scan import GroupStart, Scan
from corpusmill._prepare.worker import ChunkBuilder, ChunkTask, MadeChunk, WorkerSetup, WrongEngine
from corpusmill._read.sources import Source
from corpusmill._read.text_field import TextFieldCheck
from corpusmill._store.manifest import REVISION

_BYTES_PER_PROCESS = 2 * MB  # Less text is done before another process has started.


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
    """Without an executor it reads as usual but makes and writes nothing, as `explain` needs."""

    def __init__(
        self,
        request: Request,
        sources: list[Source],
        console: Console,
        executor: Executor | None,
    ) -> None:
        self._request, self._console, self._is_dry = request, console, executor is None
        self.cache = ChunkCache(request, may_write=not self._is_dry)
        self.assembly = Assembly(request, self.cache)
        self._budget = MemoryBudget(request, sources, self.cache.allows_fast)
        self._scan = Scan(request, sources, self.cache)
        self.changes = Changes(request)
        self._text_fields = TextFieldCheck()
        self._meter = _Meter(sum(source.size for source in sources))
        self._executor = executor or LocalExecutor()
        self._setup = WorkerSetup.of(request, self._budget.is_fast)
        self._last_source = sources[-1].path
        self._under_way: deque[ChunkInput] = deque()  # These are in the order of their tasks.
        self._notes_told: set[str] = set()
        self._has_checked_disk = False
        self.chunks_to_do = self.documents_tokenized = 0

    @property
    def chunks(self) -> int:
        return self._meter.chunks

    def run(self) -> WrongEngine | None:
        """End early if a fast engine is caught giving wrong ids. Another job redoes its chunks."""
        title, meter = "Reading" if self._is_dry else "Preparing", self._meter
        with (
            self._console.progress(title, meter.total or None) as meter.update,
            ExitStack() as stack,
        ):
            nodes = self._read_on_nodes(stack)
            tasks = stack.enter_context(closing(self._tasks(nodes)))
            for result in self._results(tasks, stack):
                if isinstance(result, WrongEngine):
                    self.cache.distrust(result.engine)
                    return result
                self._take(result)
        self.assembly.trim()
        return None

    def _read_on_nodes(self, stack: ExitStack) -> NodeReading | None:
        if not isinstance(self._executor, Cluster) or self._request.spec.token_limit:
            return None
        # One file is better read here, where a killed call can go on in its middle.
        if len(files := self._scan.unread_large_files()) < 2:
            return None
        read = partial(read_on_node, self._request.chunker)
        items = stack.enter_context(self._executor.read(read, files, self._budget.workers))
        return NodeReading(files, items, self._console)

    def _tasks(self, nodes: NodeReading | None) -> Generator[ChunkTask, None, None]:
        """Go through the input, and yield a task for each chunk that does not exist."""
        for start in self._scan.groups():
            self._meter.chunks += len(start.group.entries)
            self._meter.skip(start.reused_bytes)
            self.changes.see_entries(start.group)
            self.assembly.begin(start.group)
            if self.assembly.has_enough:
                return
            if nodes:
                yield from self._tasks_of(nodes.wait_for(start))
            for chunk_input in self._read(start, nodes):
                self._expect(chunk_input)
                if chunk_input.blocks:  # One that a node read was dealt with when it arrived.
                    yield from self._tasks_of([(chunk_input, None)])
                if nodes:
                    yield from self._tasks_of(nodes.poll())
                self._place_finished()
                if self.assembly.has_enough:
                    return

    def _read(self, start: GroupStart, nodes: NodeReading | None) -> Iterable[ChunkInput]:
        """Read a group's files, unless an earlier call or a node has done so."""
        group, resume, sources, is_large = start
        if not sources:
            return ()
        if nodes and (chunk_inputs := nodes.take(start)) is not None:
            return chunk_inputs
        return self._request.chunker.read(sources, group, resume, is_large)

    def _expect(self, chunk_input: ChunkInput) -> None:
        """Give a chunk the next slot in the corpus's list of chunks."""
        for found in chunk_input.text_fields:
            self._text_fields.see(found)
        self._meter.chunks += 1
        self._meter.scanned += chunk_input.file_bytes
        self.changes.see_chunk_input(self.assembly.file_groups[-1], chunk_input)
        self.assembly.expect(chunk_input)

    def _tasks_of(self, read: Iterable[tuple[ChunkInput, ChunkTask | None]]) -> Iterator[ChunkTask]:
        """Look for each chunk in the cache. A chunk input that a node read comes with its task."""
        for chunk_input, task_on_node in read:
            chunks, key = self.assembly.chunks, chunk_input.key
            is_new = key not in chunks
            if is_new:
                chunks[key] = self.cache.find(key)
            is_to_do = is_new and chunks[key] is None
            self.chunks_to_do += is_to_do
            if is_to_do and not self._is_dry:
                self._under_way.append(chunk_input)
                yield task_on_node or ChunkTask.of(chunk_input, self._memory_for(chunk_input))
            else:
                self._meter.advance(chunk_input.file_bytes)

    def _memory_for(self, chunk_input: ChunkInput) -> int:
        return 0 if isinstance(self._executor, Cluster) else self._budget.memory_for(chunk_input)

    def _results(
        self, tasks: Iterator[ChunkTask], stack: ExitStack
    ) -> Iterator[MadeChunk | WrongEngine]:
        """Have the chunks made. Workers are started only once there is a task for them."""
        if not (first_task := deque(islice(tasks, 1))):
            return iter(())
        tasks, first = chain(take_each(first_task), tasks), self._under_way[0]
        builder, budget, executor = ChunkBuilder(self._setup), self._budget, self._executor
        if not (is_only_chunk := first.last_of == self._last_source):
            self._announce()
        check_node = None
        if isinstance(executor, Cluster):
            witness = stack.enter_context(witness_in(self._request.folder))
            check_node = NodeContract.of_caller(self._setup, witness).check
        elif is_only_chunk or budget.workers == 1:
            return (self._make_here(builder, task) for task in tasks)
        unread = int(self._meter.total - self._meter.scanned)
        likely_chunks = 2 + unread // max(first.file_bytes, 1)
        stack.enter_context(executor.head_start(min(likely_chunks, budget.workers), WORKER))
        mapping = executor.map(
            builder,
            tasks,
            budget.workers,
            memory=Memory(budget.per_worker, budget.for_chunks, attrgetter("memory")),
            progress=self._meter.advance,
            check_node=check_node,
        )
        return stack.enter_context(mapping)

    def _make_here(self, builder: ChunkBuilder, task: ChunkTask) -> MadeChunk | WrongEngine:
        """Begin at once in this process. Workers take some of the records when they are ready."""
        budget, size = self._budget, self._under_way[0].size
        fitting = budget.for_chunks // task.memory
        processes = min(budget.workers, fitting, size // _BYTES_PER_PROCESS)
        return builder.make(task, self._meter.advance, self._executor, processes)

    def _announce(self) -> None:
        """Say early why the job has work to do, and why it has few workers."""
        budget = self._budget
        if budget.workers < budget.wanted_workers and self._executor.is_on_this_machine:
            workers = plural(budget.workers, "worker")
            self._console.say(f"Using {workers}, not {budget.wanted_workers}, to fit --memory.")
        for reason in self.changes.settings():
            self._console.say(f"Tokenizing again, because {reason}.")

    def _take(self, made: MadeChunk) -> None:
        chunk_input = self._under_way.popleft()
        if made.key != chunk_input.key:  # A lost node's file was read again, with another result.
            raise CorpusmillError(
                "An input changed while it was being read. Run the same command again."
            )
        chunk = self.assembly.chunks[made.key] = self.cache.add(made.written)
        self.documents_tokenized += chunk.info.documents
        if made.note and made.note not in self._notes_told:
            self._notes_told.add(made.note)
            self._console.say(made.note)
        self._check_disk(chunk.size, chunk_input.file_bytes)
        self._place_finished()

    def _place_finished(self) -> None:
        self.assembly.place_finished()
        if self.chunks_to_do and not self._is_dry:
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
        reasons = self.changes.settings() + self.changes.files()
        if request.earlier is None:
            if request.has_other_slices:
                reasons.append("the corpus has another share of the input")
            elif request.folder.manifest.exists():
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
            why = "is ruled out by --engine reference" if request.spec.engine != "auto" else why
            reasons.append(f"{first_few(sorted(cache.refused_engines))} made the chunks and {why}")
        if cache.borrowed:
            others = first_few(sorted(set(cache.borrowed.values())))
            reasons.append(f"{plural(len(cache.borrowed), 'chunk')} found in {others}")
        groups = request.earlier.file_groups if request.earlier and request.is_as_earlier() else ()
        stamps = (stamp for group in groups for stamp in group.inputs)
        if self.chunks_to_do and any(stamp.revision != REVISION for stamp in stamps):
            reasons.append("an earlier release read the files, and this one corrects some records")
        if self.chunks_to_do and not reasons:
            reasons.append("the files' records are grouped into other chunks than before")
        if reasons:
            reasons[-1] += f"; {self.chunks_to_do:,} of {plural(self.chunks, 'chunk')} to do"
        return reasons
