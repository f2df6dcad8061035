"""A worker: it shapes a chunk's records, tokenizes them and writes the chunk's file."""

import pickle
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from typing import IO

import msgspec

from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.files import atomic_write
from corpusmill._base.workers import collect_rarely, receive, send
from corpusmill._prepare.encoding import ChunkWork, RecordEncoder, RecordMessage, WorkerSetup
from corpusmill._store.chunk import ChunkWriter, WrittenChunk, chunk_name
from corpusmill._store.folder import CorpusFolder
from corpusmill._tokenize.checks import EngineMismatchError


class ChunkBuilder:
    def __init__(self, setup: WorkerSetup) -> None:
        self._setup = setup
        self._records = RecordEncoder(setup)
        self.encoder = self._records.encoder

    def make(self, key: str, work: ChunkWork, advance: Callable[[float], None]) -> str:
        """Return the chunk's name."""
        folder, engine = CorpusFolder(self._setup.folder), self.encoder.engine
        if self.encoder.fast:
            self.encoder.fast.start_chunk(work.size)
        noticed: Counter[str] = Counter()
        text_bytes, has_refused = 0, False
        with atomic_write(folder.chunk(chunk_name(key, engine))) as pending:
            vocab_size = self._setup.tokenizer.info.vocab_size
            writer = ChunkWriter(pending.file, vocab_size, self._setup.kept_fields)
            for records in work.results(self._records):
                text_bytes += records.write(writer)
                noticed.update(records.noticed)
                has_refused |= records.has_refused
                advance(records.size / work.size)
            writer.finish(key, engine, text_bytes, noticed)
            # The file name also records the engine, the record limit and any missing images.
            limit = self._setup.record_limit if has_refused else 0
            missing = writer.marks.missing
            pending.path = folder.chunk(chunk_name(key, engine, limit, sorted(missing)))
        return pending.path.name


class Task(msgspec.Struct):
    """Announces a chunk, and says how many messages of records follow."""

    key: str
    messages: int


class Progressed(msgspec.Struct, tag=True):
    share: float


class Finished(msgspec.Struct, tag=True):
    written: WrittenChunk
    note: str  # It is for the user, such as why the fast engine was not used.


class Failed(msgspec.Struct, tag=True):
    message: str
    wrong_engine: str = ""


Reply = Progressed | Finished | Failed


class Worker:
    """Makes chunks, in a process of its own or in the caller's, and turns errors into replies."""

    def __init__(self, setup: WorkerSetup) -> None:
        self._setup = setup
        self._builder: ChunkBuilder | None = None

    def warm_up(self) -> None:
        with suppress(CorpusmillError, OSError):  # The first chunk meets it again, and reports it.
            self._builder = ChunkBuilder(self._setup)

    def run(
        self,
        key: str,
        messages: list[RecordMessage],
        advance: Callable[[float], None],
        helpers: int = 0,
    ) -> Finished | Failed:
        """`messages` is emptied. So many further processes help."""
        try:
            with (
                explain_os_errors(self._setup.folder),
                closing(ChunkWork(self._setup, messages, helpers)) as work,
            ):
                self._builder = self._builder or ChunkBuilder(self._setup)
                path = CorpusFolder(self._setup.folder).chunk(
                    self._builder.make(key, work, advance)
                )
                return Finished(WrittenChunk.at(path), self._builder.encoder.warning)
        except EngineMismatchError as error:
            assert self._builder
            return Failed(str(error), self._builder.encoder.engine)
        except CorpusmillError as error:
            return Failed(str(error))


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    worker = Worker(pickle.loads(receive(requests, bytes)))
    worker.warm_up()
    collect_rarely()
    while True:
        task = receive(requests, Task)
        messages = [receive(requests, RecordMessage) for _ in range(task.messages)]
        send(replies, worker.run(task.key, messages, lambda s: send(replies, Progressed(s))))
