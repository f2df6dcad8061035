"""From torchrun's environment and a call's settings to the ranks of its job."""

import atexit
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.hashing import digest
from corpusmill._train.groups import without_greetings
from corpusmill._train.launch import Launch, RankError, launch
from corpusmill._train.ranks import Ranks, is_of_the_link
from corpusmill._train.settings import CallSettings

_TO_JOIN = 900.0  # seconds: machines start at different times


def _store_of_this_start(own: Launch, patience: timedelta) -> Any:
    """After a restart, torchrun's store still holds the addresses of the ranks that died.

    So each rank draws a name, and they meet under all the names together.
    """
    store = next(rendezvous("env://", timeout=patience))[0]
    keys = [f"corpusmill/{rank}" for rank in range(own.ranks)]
    store.set(keys[own.rank], os.urandom(8).hex())
    deadline = time.monotonic() + patience.total_seconds()
    while time.monotonic() < deadline:
        fresh = dist.PrefixStore(digest(store.multi_get(keys)), store)  # type: ignore[attr-defined]
        fresh.set(keys[own.rank], "here")
        if fresh.check(keys):
            return fresh
        time.sleep(0.05)
    raise RuntimeError("some never came")


def _connect(own: Launch, timeout: float) -> None:
    if dist.is_initialized():
        return
    patience = timedelta(seconds=max(timeout, _TO_JOIN))
    try:
        store = _store_of_this_start(own, patience)
        with without_greetings():
            dist.init_process_group(
                "gloo", timeout=patience, world_size=own.ranks, rank=own.rank, store=store
            )
    except (RuntimeError, ValueError) as error:
        address = ":".join(os.environ.get(name, "?") for name in ("MASTER_ADDR", "MASTER_PORT"))
        raise RankError(
            f"Rank {own.rank} could not join the others at {address} ({first_line(error)}). Check "
            "that all have started and can reach it; GLOO_SOCKET_IFNAME chooses the network."
        ) from None
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


@contextmanager
def joined(settings: CallSettings) -> Iterator[Ranks]:
    timeout, own = settings.rank_timeout, launch()
    if settings.parallel and not own:
        raise CorpusmillError(
            f"--parallel {settings.parallel} needs a process for each device. Start them with "
            "`torchrun --nproc-per-node N -m corpusmill ...`, or leave out --parallel."
        )
    # A script with its own process group may well train on one of its ranks alone.
    if own and own.ranks > 1 and not settings.parallel and not dist.is_initialized():
        raise CorpusmillError(
            f"This is one of {own.ranks} processes (WORLD_SIZE), and --parallel does not say how "
            "they share the work. Give --parallel ddp, or fsdp or tensor for a model that is too "
            "large for one device."
        )
    if not own or own.ranks == 1 or not settings.parallel:
        yield Ranks()
        return
    _connect(own, timeout)
    ranks = Ranks(own, timeout, settings.out)
    try:
        yield ranks
    except RuntimeError as error:
        if is_of_the_link(error):
            raise ranks.lost(error) from None
        raise
