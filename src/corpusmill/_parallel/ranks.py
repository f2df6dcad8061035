"""The processes of one job: how they find each other, and how they come to agree.

A process on its own is a job of one rank, so the code that uses `Ranks` has no special case for it.
Decisions and errors travel as JSON over gloo, whatever the device, so they never wait for a GPU.
Every wait has a time-out, so a rank that is gone ends the job.
"""

import atexit
import os
import platform
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.rendezvous import rendezvous

from corpusmill._base.console import Console, SilentConsole
from corpusmill._base.errors import CorpusmillError, DamagedError, explain_os_errors, first_line
from corpusmill._base.hashing import digest
from corpusmill._parallel.launch import Launch, RankError, launch

T = TypeVar("T")

_LENGTH_BYTES = 8
_INLINE_BYTES = 120  # A message up to this size takes one exchange, and a longer one two.
_KEEP_ALIVE_SECONDS = 5.0
_JOIN_SECONDS = 900.0  # Machines start at different times.
_SHARED_ERRORS = {kind.__name__: kind for kind in (CorpusmillError, DamagedError)}

_groups: dict[tuple[str, float, str], Any] = {}


class _Status(msgspec.Struct, omit_defaults=True):
    """What a rank tells the others about the work that it does independently."""

    is_busy: bool = False
    error_type: str = ""
    message: str = ""
    host: str = ""
    add_flags: tuple[str, ...] = ()

    @classmethod
    def of_error(cls, error: BaseException) -> "_Status":
        if not isinstance(error, CorpusmillError):
            return cls(False, "unexpected", f"{first_line(error)}.", platform.node())
        kind = DamagedError if isinstance(error, DamagedError) else CorpusmillError
        return cls(False, kind.__name__, error.message, platform.node(), error.add_flags)


class Ranks:
    """One rank's view of its job. Every rank must make the same calls in the same order."""

    def __init__(self, launched: Launch | None = None, timeout: float = 0, run: str = "") -> None:
        """`run` is the folder that a message names when a file operation fails."""
        self.rank, self.world_size, self.local_rank = launched or Launch()
        self.is_rank0 = self.rank == 0
        self.is_local_rank0 = self.local_rank == 0
        self._timeout = timeout
        self._run = run
        self._connection_error: RankError | None = None

    def console(self, console: Console) -> Console:
        """Return a console that prints on rank 0 only."""
        return console if self.is_rank0 else SilentConsole()

    def model_group(self, device: torch.device) -> Any:
        """Return the process group for the model's tensors."""
        return _process_group("nccl" if device.type == "cuda" else "gloo", self._timeout, "model")

    @property
    def _control_group(self) -> Any:
        if self._connection_error:
            raise self._connection_error
        return _process_group("gloo", self._timeout, "control")

    def all_gather(self, value: T, kind: Any = Any) -> list[T]:
        """Return every rank's value, on every rank. `kind` is the type to decode them as.

        `dist.all_gather_object` would unpickle what comes from the network. It also takes two
        exchanges for the smallest value, and every micro-batch waits for one.
        """
        if self.world_size == 1:
            return [value]
        data = msgspec.json.encode(value)
        with_length = len(data).to_bytes(_LENGTH_BYTES, "little") + data
        heads = self._all_gather_bytes(with_length, _LENGTH_BYTES + _INLINE_BYTES)
        lengths = [int.from_bytes(head[:_LENGTH_BYTES], "little") for head in heads]
        if max(lengths) > _INLINE_BYTES:
            bodies = self._all_gather_bytes(data, max(lengths))
        else:
            bodies = [head[_LENGTH_BYTES:] for head in heads]
        pairs = zip(bodies, lengths, strict=True)
        return [msgspec.json.decode(body[:length], type=kind) for body, length in pairs]

    def _all_gather_bytes(self, data: bytes, size: int) -> list[bytes]:
        sent = torch.frombuffer(bytearray(data[:size].ljust(size)), dtype=torch.uint8)
        received = [torch.empty_like(sent) for _ in range(self.world_size)]
        try:
            dist.all_gather(received, sent, self._control_group)
        except RuntimeError as error:
            self._connection_error = self.lost_rank_error(error)
            raise self._connection_error from None
        return [tensor.numpy().tobytes() for tensor in received]

    def any(self, condition: bool) -> bool:
        """Return whether the condition holds on any rank."""
        return any(self.all_gather(condition))

    def spans_machines(self) -> bool:
        """Return whether the ranks are on more than one machine. All ranks call this."""
        return sum(self.all_gather(self.is_local_rank0)) > 1

    def send_to_rank0(self, tensor: Tensor) -> None:
        """Send a tensor on the CPU, for which rank 0 calls `receive`."""
        if tensor.numel():
            dist.send(tensor, 0, self._control_group)

    def receive(self, tensor: Tensor, sender: int) -> Tensor:
        if tensor.numel():
            dist.recv(tensor, sender, self._control_group)
        return tensor

    @contextmanager
    def independently(self) -> Iterator[None]:
        """Wrap work in which the ranks do not communicate, however long it takes.

        All ranks leave the block together, and if one raises an error, all do. Meanwhile a thread
        keeps saying that this rank is busy, so that those who wait for it do not time out.
        """
        if self.world_size == 1:
            yield
            return
        ended = threading.Event()

        def keep_alive() -> None:
            with suppress(RankError):
                while not ended.wait(min(_KEEP_ALIVE_SECONDS, self._timeout / 4)):
                    self.all_gather(_Status(is_busy=True), _Status)

        thread = threading.Thread(target=keep_alive, daemon=True)
        thread.start()
        status, failure = _Status(), None
        try:
            with explain_os_errors(self._run):
                yield
        except BaseException as error:
            status, failure = _Status.of_error(error), error
        ended.set()
        thread.join()
        try:
            statuses = self.all_gather(status, _Status)
            while any(other.is_busy for other in statuses):
                statuses = self.all_gather(status, _Status)
        finally:
            if failure and not isinstance(failure, CorpusmillError):
                raise failure
        for rank, other in enumerate(statuses):
            if other.error_type:
                where = f"On rank {rank} ({other.host}): " if rank else ""
                kind = _SHARED_ERRORS.get(other.error_type, RankError)
                raise kind(where + other.message, other.add_flags) from failure

    def on_rank0(self, work: Callable[[], T], kind: Any = Any) -> T:
        """Do the work on rank 0, and return its result on every rank."""
        result: Any = None
        with self.independently():
            if self.is_rank0:
                result = work()
        return self.all_gather(result, kind | None)[0]  # type: ignore[no-any-return]

    def local_rank0_first(self, work: Callable[[], T]) -> T:
        """Do the work on every rank, but let one on each machine go first and fill the caches."""
        with self.independently():
            if self.is_local_rank0:
                result = work()
        with self.independently():
            if not self.is_local_rank0:
                result = work()
        return result

    def require_same(self, values: dict[str, Any]) -> None:
        """Raise an error that names the first value in which the ranks differ."""
        expected, *others = self.all_gather(values)
        for rank, found in enumerate(others, start=1):
            for name in expected:
                if found[name] != expected[name]:
                    raise CorpusmillError(
                        f"The ranks differ in {name}: rank 0 has {expected[name]}, and rank {rank} "
                        f"has {found[name]}. Give every machine the same command, corpus and "
                        "versions."
                    )

    def local_error(self, message: str) -> CorpusmillError:
        """Make the error for a failure of this rank alone, of which the others cannot be told."""
        if self.world_size == 1:
            return CorpusmillError(message)
        return RankError(f"On rank {self.rank} ({platform.node()}): {message}")

    def lost_rank_error(self, error: RuntimeError) -> RankError:
        """Put one of torch's connection errors in plain words."""
        how = "has ended, or its connection broke"
        if "timed out" in str(error).lower() or "timeout" in str(error).lower():
            how = f"gave no answer within --rank-timeout ({self._timeout:g} s)"
        return RankError(
            f"Rank {self.rank} stops, because another rank {how}. Look for the cause in that "
            "one's log. The same command goes on from the last checkpoint."
        )


def is_connection_error(error: Exception) -> bool:
    return isinstance(error, dist.DistError) or "gloo" in str(error).lower()


@contextmanager
def join_ranks(parallel: str | None, timeout: float, run: str) -> Iterator[Ranks]:
    """Connect to the job's other ranks, after checking that --parallel suits the launch."""
    launched = launch()
    if parallel and not launched:
        raise CorpusmillError(
            f"--parallel {parallel} needs a process for each device. Start them with "
            "`torchrun --nproc-per-node N -m corpusmill ...`, or leave out --parallel."
        )
    # A script with its own process group may well train on one of its ranks alone.
    if launched and launched.world_size > 1 and not parallel and not dist.is_initialized():
        raise CorpusmillError(
            f"This is one of {launched.world_size} processes (WORLD_SIZE), and --parallel does not "
            "say how they share the work. Give --parallel ddp, or fsdp or tensor for a model that "
            "is too large for one device."
        )
    if not launched or launched.world_size == 1 or not parallel:
        yield Ranks()
        return
    if not dist.is_initialized():
        _init_default_group(launched, timedelta(seconds=max(timeout, _JOIN_SECONDS)))
    ranks = Ranks(launched, timeout, run)
    try:
        yield ranks
    except RuntimeError as error:
        if is_connection_error(error):
            raise ranks.lost_rank_error(error) from None
        raise


def _init_default_group(launched: Launch, timeout: timedelta) -> None:
    rank, world_size, _ = launched
    try:
        store = _fresh_store(launched, timeout)
        with _silence_stdout():
            dist.init_process_group(
                "gloo", timeout=timeout, world_size=world_size, rank=rank, store=store
            )
    except (RuntimeError, ValueError) as error:
        address = ":".join(os.environ.get(name, "?") for name in ("MASTER_ADDR", "MASTER_PORT"))
        raise RankError(
            f"Rank {rank} could not join the others at {address} ({first_line(error)}). Check "
            "that all have started and can reach it; GLOO_SOCKET_IFNAME chooses the network."
        ) from None
    atexit.register(_destroy_default_group)


def _destroy_default_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _fresh_store(launched: Launch, timeout: timedelta) -> Any:
    """Return a part of torchrun's store that no earlier start of this job has used.

    After a restart the store still holds the addresses of the ranks that died. So each rank posts
    a random name, and the ranks meet under a prefix that is the hash of all the names.
    """
    store = next(rendezvous("env://", timeout=timeout))[0]
    keys = [f"corpusmill/{rank}" for rank in range(launched.world_size)]
    store.set(keys[launched.rank], os.urandom(8).hex())
    deadline = time.monotonic() + timeout.total_seconds()
    while time.monotonic() < deadline:
        fresh = dist.PrefixStore(digest(store.multi_get(keys)), store)  # type: ignore[attr-defined]
        fresh.set(keys[launched.rank], "here")
        if fresh.check(keys):
            return fresh
        time.sleep(0.05)
    raise RuntimeError("some never came")


def _process_group(backend: str, timeout: float, purpose: str) -> Any:
    """Return a group that lasts as long as the process: torch cannot reliably make one twice."""
    key = (backend, timeout, purpose)
    if key not in _groups:
        if not _groups:
            atexit.register(_destroy_groups)
        with _silence_stdout():
            _groups[key] = dist.new_group(backend=backend, timeout=timedelta(seconds=timeout))
    return _groups[key]


def _destroy_groups() -> None:
    """Drop every reference to the groups, which is what ends their threads.

    A thread that is still freeing its last message when Python shuts down aborts the process, and
    torchrun then takes the finished job for a failed one.
    """
    while _groups:
        group = _groups.popitem()[1]
        with suppress(ValueError):  # The user's script has destroyed all groups itself.
            dist.destroy_process_group(group)


@contextmanager
def _silence_stdout() -> Iterator[None]:
    """In torch 2.10, gloo reports each connection on stdout, which belongs to --json."""
    sys.stdout.flush()
    with open(os.dup(1), "wb") as stdout, open(os.devnull, "wb") as devnull:
        os.dup2(devnull.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout.fileno(), 1)
