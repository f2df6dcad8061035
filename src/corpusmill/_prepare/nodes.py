"""What `prepare` asks of a cluster's nodes: to be like the caller, and to read large files.

Nodes only propose chunk inputs. The caller still decides which need making, and puts them in order.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.executor import ReadItem
from corpusmill._base.files import Location, display_path, stamp_of, temporary_name, write_bytes
from corpusmill._prepare.chunking import Chunker, ChunkInput
from corpusmill._prepare.scan import GroupStart
from corpusmill._prepare.worker import ChunkTask, WorkerSetup
from corpusmill._read.sources import Source
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.manifest import FileGroup


@contextmanager
def witness_in(folder: CorpusFolder) -> Iterator[Location]:
    """Put a new file into the folder. A node that sees it shares the folder with the caller."""
    write_bytes(witness := temporary_name(folder.path / "witness"), b"")
    try:
        yield witness
    finally:
        with suppress(OSError):
            witness.unlink()


@dataclass(frozen=True)
class NodeContract:
    """What a node must share with the caller, lest it make other chunks under the same keys."""

    setup: WorkerSetup
    witness: Location
    directory: str
    shape: object  # It is the shape's identity, which covers the source of a hook.

    @classmethod
    def of_caller(cls, setup: WorkerSetup, witness: Location) -> "NodeContract":
        return cls(setup, witness, os.getcwd(), setup.shape.identity(setup.tokenizer))

    def check(self) -> None:
        with explain_os_errors(self.setup.folder):
            if not self.witness.exists():
                raise CorpusmillError(
                    f"it does not share {self.setup.folder} with this machine. Put the corpus at "
                    "a URL, or in a folder that every node mounts at the same path: see --out and "
                    "$CORPUSMILL_CACHE."
                )
        if (images := self.setup.shape.image_dir) and not os.path.isdir(images):
            raise CorpusmillError(f"it has no {images}. Mount the images there.")
        with suppress(OSError):  # A hook's path starts there.
            os.chdir(self.directory)
        if self.shape != self.setup.shape.identity(self.setup.tokenizer):
            raise CorpusmillError("its copy of the hook differs. Keep the hook in a shared folder.")


class Unseen:
    """A node does not see the caller's file."""


def read_on_node(
    chunker: Chunker, source: Source
) -> Iterator[tuple[ChunkInput | FileGroup | Unseen, ChunkTask | None]]:
    """Yield each chunk input without its records, and the task that holds them. Then the group."""
    if not _is_visible(source):
        yield Unseen(), None
        return
    group = FileGroup([], [], closed=False)
    for chunk_input in chunker.read([source], group, None, is_large=True):
        task = ChunkTask.of(chunk_input)
        chunk_input.blocks = []
        yield chunk_input, task
    yield group, None


def _is_visible(source: Source) -> bool:
    if not source.local_path:
        return True
    try:
        stat = os.stat(source.local_path)
    except OSError:
        return False
    return (stat.st_size, stamp_of(stat)) == (source.size, source.stamp)


@dataclass
class _File:
    path: str
    chunk_inputs: list[ChunkInput] = field(default_factory=list)
    group: FileGroup | None = None  # It is set once a node has read the file to its end.
    is_over: bool = False


class NodeReading:
    """Collects what the nodes read. `items` is what `Cluster.read` gives for these sources."""

    def __init__(
        self, sources: list[Source], items: Callable[[bool], list[ReadItem]], console: Console
    ) -> None:
        self._files = [_File(source.path) for source in sources]
        self._untaken = {file.path: file for file in self._files}
        self._items, self._console = items, console
        self._has_told_of_unseen = False

    def poll(self, wait: bool = False) -> Iterator[tuple[ChunkInput, ChunkTask]]:
        """Yield the chunk inputs that have arrived, of any file, each with its task."""
        for index, summary, task in self._items(wait):
            file = self._files[index]
            if isinstance(summary, ChunkInput):
                file.chunk_inputs.append(summary)
                yield summary, task
            elif isinstance(summary, FileGroup):
                file.group = summary
            elif summary is None:
                file.is_over = True
            elif not self._has_told_of_unseen:
                self._has_told_of_unseen = True
                self._console.say(
                    f"Not every node sees {display_path(file.path)}, so it is read on this machine."
                )

    def _file_of(self, start: GroupStart) -> _File | None:
        is_unread = start.sources and not start.group.inputs
        return self._untaken.get(start.sources[0].path) if is_unread else None

    def wait_for(self, start: GroupStart) -> Iterator[tuple[ChunkInput, ChunkTask]]:
        """Poll until the node that reads this group's file, if any does, has stopped."""
        file = self._file_of(start)
        while file and not file.is_over:
            yield from self.poll(wait=True)

    def take(self, start: GroupStart) -> list[ChunkInput] | None:
        """Fill in the group and return its chunk inputs, or None if the caller must read it.

        So where a node has failed, the caller meets the error as a local job would.
        """
        if not (file := self._file_of(start)) or not file.group:
            return None
        del self._untaken[file.path]
        start.group.inputs, start.group.closed = file.group.inputs, file.group.closed
        chunk_inputs, file.chunk_inputs = file.chunk_inputs, []
        return chunk_inputs
