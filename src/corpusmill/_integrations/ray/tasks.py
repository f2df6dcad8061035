"""What runs on a cluster's nodes. A task always gives one result, so Ray may repeat it."""

import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.files import Location, stamp_of
from corpusmill._base.workers import collect_rarely
from corpusmill._prepare.chunking import Chunker, ChunkInput
from corpusmill._prepare.encoding import RecordMessage, WorkerSetup
from corpusmill._prepare.pool import messages_of
from corpusmill._prepare.worker import Failed, Finished, Worker
from corpusmill._read.sources import Source
from corpusmill._store.manifest import FileGroup

Payload = tuple[str, list[RecordMessage]]  # It is a chunk's key and its records.


@dataclass(frozen=True)
class NodeContract:
    """What a node must share with the caller, lest it make other chunks under the same keys."""

    setup: WorkerSetup
    witness: Location  # The caller has just put this file into the corpus folder.
    directory: str
    code: str
    shape: object  # It is the shape's identity, which covers the source of a hook.

    @classmethod
    def of_caller(cls, setup: WorkerSetup, witness: Location) -> "NodeContract":
        return cls(
            setup, witness, os.getcwd(), source_digest(), setup.shape.identity(setup.tokenizer)
        )

    def check(self) -> None:
        if self.code != source_digest():
            raise CorpusmillError("its corpusmill differs from this machine's. Install the same.")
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


def source_digest() -> str:
    """Hash the package's source, since clones of different days can have one version number."""
    state = xxhash.xxh3_128()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        state.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return state.hexdigest()


# Ray keeps its processes, so the tokenizer is loaded once a job.
_worker: dict[Location, Worker] = {}


def make(contract: NodeContract, key: str, payload: Payload) -> Finished | Failed:
    if contract.witness not in _worker:
        try:
            contract.check()
        except CorpusmillError as error:
            return Failed(f"The Ray node {platform.node()} cannot take part: {error}")
        _worker.clear()
        _worker[contract.witness] = Worker(contract.setup)
        collect_rarely()
    if payload[0] != key:
        return Failed("An input changed while it was being read. Run the same command again.")
    return _worker[contract.witness].run(key, payload[1], lambda share: None)


def read(chunker: Chunker, source: Source) -> Iterator[ChunkInput | Payload | FileGroup]:
    """Yield each chunk input without its records, and then those, which stay on the cluster.

    The file's group comes last. Nothing comes where this node does not see the caller's file.
    """
    if source.local_path:
        try:
            stat = os.stat(source.local_path)
        except OSError:
            return
        if (stat.st_size, stamp_of(stat)) != (source.size, source.stamp):
            return
    group = FileGroup([], [], closed=False)
    for chunk_input in chunker.read([source], group, None, is_large=True):
        payload = chunk_input.key, list(messages_of(chunk_input))
        chunk_input.blocks = []
        yield chunk_input
        yield payload
    yield group
