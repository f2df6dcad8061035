"""A process that writes some of an export's files, since laying out rows holds Python's lock."""

import pickle
from pathlib import Path
from typing import IO

import msgspec

from corpusmill._base import processes
from corpusmill._base.errors import CorpusmillError, plain_os_errors
from corpusmill._export.parts import Whole


class _Reply(msgspec.Struct):
    counts: dict[str, int] = {}
    error: str = ""


class Helper:
    def __init__(self) -> None:
        self._process = processes.spawn(__name__)

    def learn(self, parts: bytes) -> None:
        """`parts` are pickled, and pass only through this pipe."""
        self._ask(parts)

    def write(self, name: str, path: Path) -> dict[str, int]:
        return self._ask((name, str(path))).counts

    def _ask(self, message: object) -> _Reply:
        assert self._process.stdin
        assert self._process.stdout
        try:
            processes.send(self._process.stdin, message)
            reply: _Reply = processes.receive(self._process.stdout, _Reply)
        except (EOFError, BrokenPipeError):
            raise CorpusmillError(f"{processes.obituary(self._process)}.") from None
        if reply.error:
            raise CorpusmillError(reply.error)
        return reply

    def close(self) -> None:
        processes.stop(self._process)
        assert self._process.stdout
        self._process.stdout.close()


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    parts: dict[str, Whole] = pickle.loads(processes.receive(requests, bytes))
    processes.send(replies, _Reply())
    processes.collect_rarely()
    while True:
        name, path = processes.receive(requests, tuple[str, str])
        try:
            with plain_os_errors(path):
                reply = _Reply(dict(parts[name].write(Path(path)) or {}))
        except CorpusmillError as error:
            reply = _Reply(error=str(error))
        processes.send(replies, reply)
