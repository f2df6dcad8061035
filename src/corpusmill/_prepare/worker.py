"""A worker process, and the messages that pass through its pipes."""

from collections.abc import Callable
from contextlib import suppress
from typing import IO

import msgspec

from corpusmill._base.errors import CorpusmillError, plain_os_errors
from corpusmill._base.processes import collect_rarely, receive, send
from corpusmill._encode.checked import MismatchError
from corpusmill._prepare.mill import Batch, Mill, Setup
from corpusmill._store.chunk import Written
from corpusmill._store.folder import Folder


class Task(msgspec.Struct):
    key: str
    batches: int


class Advanced(msgspec.Struct, tag=True):
    share: float


class Made(msgspec.Struct, tag=True):
    written: Written
    note: str


class Failed(msgspec.Struct, tag=True):
    message: str
    wrong_engine: str = ""


Reply = Advanced | Made | Failed


class Worker:
    """The same work in a process of its own or in the caller's."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._mill: Mill | None = None

    def warm_up(self) -> None:
        with suppress(CorpusmillError, OSError):  # the first chunk meets it again, and reports it
            self._mill = Mill(self._setup)

    def run(
        self, key: str, batches: list[Batch], advance: Callable[[float], None]
    ) -> Made | Failed:
        try:
            with plain_os_errors(self._setup.folder):
                self._mill = self._mill or Mill(self._setup)
                path = Folder(self._setup.folder).chunk(self._mill.make(key, batches, advance))
                return Made(Written.at(path), self._mill.encoder.note)
        except MismatchError as error:
            assert self._mill
            return Failed(str(error), self._mill.encoder.engine)
        except CorpusmillError as error:
            return Failed(str(error))


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    worker = Worker(receive(requests, Setup))
    worker.warm_up()
    collect_rarely()
    while True:
        task = receive(requests, Task)
        batches = [receive(requests, Batch) for _ in range(task.batches)]
        send(replies, worker.run(task.key, batches, lambda s: send(replies, Advanced(s))))
