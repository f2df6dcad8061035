"""The processes of one job, and how they come to agree. A process alone is a job of one rank.

Decisions and errors travel as JSON over gloo, whatever the device, so they never wait for a GPU.
Every wait has a time-out: a rank that is gone ends the job.
"""

import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, DamagedError, explain_os_errors, first_line
from corpusmill._train.groups import group_for
from corpusmill._train.launch import Launch, RankError

T = TypeVar("T")

_SHORT = 120  # bytes: a message up to this size takes one exchange, a longer one two
_PULSE = 5.0  # seconds
_ERRORS = {kind.__name__: kind for kind in (CorpusmillError, DamagedError)}


class _Report(msgspec.Struct, omit_defaults=True):
    is_busy: bool = False
    kind: str = ""  # of error
    message: str = ""
    host: str = ""


class _Mute(Console):
    def warn(self, message: str) -> None:
        """The first rank says it."""


class Ranks:
    def __init__(self, own: Launch | None = None, timeout: float = 0, run: str = "") -> None:
        self.rank, self.count, self.local_rank = own or Launch()
        self.is_first = self.rank == 0
        self.is_first_here = self.local_rank == 0
        self._timeout, self._run = timeout, run
        self._lost: RankError | None = None

    def console(self, console: Console) -> Console:
        return console if self.is_first else _Mute(quiet=True)

    def group(self, device: torch.device) -> Any:
        """For the model's tensors."""
        return group_for("nccl" if device.type == "cuda" else "gloo", self._timeout, "model")

    @property
    def _talk(self) -> Any:
        if self._lost:
            raise self._lost
        return group_for("gloo", self._timeout, "talk")

    def gather(self, value: T, kind: Any = Any) -> list[T]:
        """Every rank's value, on every rank."""
        if self.count == 1:
            return [value]
        data = msgspec.json.encode(value)
        heads = self._exchange(len(data).to_bytes(8, "little") + data, 8 + _SHORT)
        sizes = [int.from_bytes(head[:8], "little") for head in heads]
        bodies = self._exchange(data, max(sizes)) if max(sizes) > _SHORT else [h[8:] for h in heads]
        return [msgspec.json.decode(b[:n], type=kind) for b, n in zip(bodies, sizes, strict=True)]

    def _exchange(self, data: bytes, size: int) -> list[bytes]:
        mine = torch.frombuffer(bytearray(data[:size].ljust(size)), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in range(self.count)]
        try:
            dist.all_gather(everyone, mine, self._talk)
        except RuntimeError as error:
            self._lost = self.lost(error)
            raise self._lost from None
        return [tensor.numpy().tobytes() for tensor in everyone]

    def any(self, condition: bool) -> bool:
        return any(self.gather(condition))

    def bring(self, tensor: Tensor, rank: int) -> Tensor:
        """Fill the first rank's `tensor` with that of `rank`. Both are on the CPU."""
        if rank and tensor.numel() and self.is_first:
            dist.recv(tensor, rank, self._talk)
        elif rank and tensor.numel() and rank == self.rank:
            dist.send(tensor, 0, self._talk)
        return tensor

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Around work that the ranks do without one another, for however long it takes.

        All leave together, and if one raises an error, all do.
        """
        if self.count == 1:
            yield
            return
        ended = threading.Event()

        def keep_in_touch() -> None:
            with suppress(RankError):
                while not ended.wait(min(_PULSE, self._timeout / 4)):
                    self.gather(_Report(is_busy=True), _Report)

        (thread := threading.Thread(target=keep_in_touch, daemon=True)).start()
        mine, failure = _Report(), None
        try:
            with explain_os_errors(self._run):
                yield
        except BaseException as error:
            mine, failure = _report(error), error
        ended.set()
        thread.join()
        try:
            reports = self.gather(mine, _Report)
            while any(report.is_busy for report in reports):
                reports = self.gather(mine, _Report)
        finally:
            if failure and not isinstance(failure, CorpusmillError):
                raise failure
        for rank, report in enumerate(reports):
            if report.kind:
                where = f"On rank {rank} ({report.host}): " if rank else ""
                raise _ERRORS.get(report.kind, RankError)(where + report.message) from failure

    def led(self, work: Callable[[], T], kind: Any = Any) -> T:
        """The first rank does the work, and all get its result."""
        result: Any = None
        with self.apart():
            if self.is_first:
                result = work()
        return self.gather(result, kind | None)[0]  # type: ignore[no-any-return]

    def in_turn(self, work: Callable[[], T]) -> T:
        """All do the work, but one a machine goes ahead and fills the caches for the others."""
        with self.apart():
            if self.is_first_here:
                result = work()
        with self.apart():
            if not self.is_first_here:
                result = work()
        return result

    def insist_on_same(self, facts: dict[str, Any]) -> None:
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, start=1):
            for name in (name for name in first if theirs[name] != first[name]):
                raise CorpusmillError(
                    f"The ranks differ in {name}: rank 0 has {first[name]}, and rank {rank} has "
                    f"{theirs[name]}. Give every machine the same command, corpus and versions."
                )

    def error_of_one(self, message: str) -> CorpusmillError:
        """For what this rank alone has met, at a moment when the others cannot be told."""
        if self.count == 1:
            return CorpusmillError(message)
        return RankError(f"On rank {self.rank} ({platform.node()}): {message}")

    def lost(self, error: RuntimeError) -> RankError:
        how = "has ended, or its connection broke"
        if "timed out" in str(error).lower() or "timeout" in str(error).lower():
            how = f"gave no answer within --rank-timeout ({self._timeout:g} s)"
        return RankError(
            f"Rank {self.rank} stops, because another rank {how}. Look for the cause in that "
            "one's log. The same command goes on from the last checkpoint."
        )


def is_of_the_link(error: Exception) -> bool:
    return isinstance(error, dist.DistError) or "gloo" in str(error).lower()


def _report(error: BaseException) -> _Report:
    if isinstance(error, CorpusmillError):
        kind = DamagedError if isinstance(error, DamagedError) else CorpusmillError
        return _Report(False, kind.__name__, str(error), platform.node())
    return _Report(False, "unexpected", f"{first_line(error)}.", platform.node())
