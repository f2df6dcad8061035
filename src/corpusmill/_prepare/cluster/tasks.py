"""What runs on a cluster's nodes. A task gives the same every time, so Ray may repeat it."""

import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from corpusmill._base.errors import CorpusmillError, plain_os_errors
from corpusmill._base.files import Location, stamp_of
from corpusmill._base.processes import collect_rarely
from corpusmill._prepare.cutting import Draft
from corpusmill._prepare.drafting import Drafter
from corpusmill._prepare.mill import Batch, Setup
from corpusmill._prepare.pool import batches_of
from corpusmill._prepare.worker import Failed, Made, Worker
from corpusmill._read.sources import Source
from corpusmill._shape.hook import hook_digest
from corpusmill._store.manifest import Stretch

Load = tuple[str, list[Batch]]  # a chunk's key and its records


@dataclass(frozen=True)
class Terms:
    """What a node must share with the caller, lest it make other chunks under the same keys."""

    setup: Setup
    sign: Location  # a file that the caller has just put into the corpus folder
    directory: str
    code: str
    hooks: object

    @classmethod
    def of_caller(cls, setup: Setup, sign: Location) -> "Terms":
        return cls(setup, sign, os.getcwd(), _code(), _hooks(setup))

    def check(self) -> None:
        if self.code != _code():
            raise CorpusmillError("its corpusmill differs from this machine's. Install the same.")
        with plain_os_errors(self.setup.folder):
            if not self.sign.exists():
                raise CorpusmillError(
                    f"it does not share {self.setup.folder} with this machine. Put the corpus at "
                    "a URL, or in a folder that every node mounts at the same path: see --out and "
                    "$CORPUSMILL_CACHE."
                )
        if self.setup.image_dir and not os.path.isdir(self.setup.image_dir):
            raise CorpusmillError(f"it has no {self.setup.image_dir}. Mount the images there.")
        with suppress(OSError):  # a hook's path starts there
            os.chdir(self.directory)
        if self.hooks != _hooks(self.setup):
            raise CorpusmillError("its copy of the hook differs. Keep the hook in a shared folder.")


def _code() -> str:
    """Clones of different days can have the same version number."""
    state = xxhash.xxh3_128()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        state.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return state.hexdigest()


def _hooks(setup: Setup) -> object:
    if setup.cerebras:
        from corpusmill._shape.cerebras.shaper import cerebras_shaping

        return cerebras_shaping(setup.cerebras, setup.tokenizer_config)
    return setup.shape.hook and hook_digest(setup.shape.hook)


_worker: dict[Location, Worker] = {}  # Ray keeps its processes, so the tokenizer is loaded once


def make(terms: Terms, key: str, load: Load) -> Made | Failed:
    if terms.sign not in _worker:
        try:
            terms.check()
        except CorpusmillError as error:
            return Failed(f"The Ray node {platform.node()} cannot take part: {error}")
        _worker.clear()
        _worker[terms.sign] = Worker(terms.setup)
        collect_rarely()
    if load[0] != key:
        return Failed("An input changed while it was being read. Run the same command again.")
    return _worker[terms.sign].run(key, load[1], lambda share: None)


@dataclass
class Read:
    """The end of a file's drafts."""

    stretch: Stretch
    text_fields: dict[frozenset[str], str]


def read(drafter: Drafter, source: Source) -> Iterator[Draft | Load | Read]:
    """Each draft without its records, and then those, which need not pass through the caller.

    It ends without a `Read` where this node sees another file than the caller does, or none.
    """
    if source.local_path:
        try:
            stat = os.stat(source.local_path)
        except OSError:
            return
        if (stat.st_size, stamp_of(stat)) != (source.size, source.stamp):
            return
    stretch = Stretch([], [], closed=False)
    for draft in drafter.drafts([source], stretch, None, is_large=True):
        load = draft.key, list(batches_of(draft))
        draft.blocks = []
        yield draft
        yield load
    yield Read(stretch, drafter.wanted.found)
