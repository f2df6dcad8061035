"""A process that writes some of an export's files, since laying out rows holds Python's lock."""

import pickle
from pathlib import Path
from typing import IO

import msgspec

from corpusmill._base import workers
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._export.outputs import WholeFile


class _Reply(msgspec.Struct):
    counts: dict[str, int] = {}
    error: str = ""


class Helper:
    def __init__(self) -> None:
        self._process = workers.spawn(__name__)

    def learn(self, parts: bytes) -> None:
        """`parts` are pickled, and pass only through this pipe."""
        self._ask(parts)

    def write(self, name: str, path: Path) -> dict[str, int]:
        return self._ask((name, str(path))).counts

    def _ask(self, message: object) -> _Reply:
        assert self._process.stdin
        assert self._process.stdout
        try:
            workers.send(self._process.stdin, message)
            reply: _Reply = workers.receive(self._process.stdout, _Reply)
        except (EOFError, BrokenPipeError):
            raise CorpusmillError(f"{workers.death_message(self._process)}.") from None
        if reply.error:
            raise CorpusmillError(reply.error)
        return reply

    def close(self) -> None:
        workers.stop(self._process)
        assert self._process.stdout
        self._process.stdout.close()


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    parts: dict[str, WholeFile] = pickle.loads(workers.receive(requests, bytes))
    workers.send(replies, _Reply())
    workers.collect_rarely()
    while True:
        name, path = workers.receive(requests, tuple[str, str])
        try:
            with explain_os_errors(path):
                reply = _Reply(dict(parts[name].write(Path(path)) or {}))
        except CorpusmillError as error:
            reply = _Reply(error=str(error))
        workers.send(replies, reply)
