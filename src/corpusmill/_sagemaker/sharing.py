"""The hosts have no disk in common, so the first one sends its corpus to the others."""

import os

import torch
import torch.distributed as dist
import xxhash

from corpusmill._base.files import Location, is_temporary, read_bytes, write_bytes
from corpusmill._store.folder import CorpusFolder
from corpusmill._train.ranks import Ranks

Listing = dict[str, tuple[int, str]]  # each file's size and hash


def _listing(corpus: CorpusFolder) -> Listing:
    listing = {}
    for path in corpus.own_files():
        name = os.path.relpath(str(path), str(corpus.path))
        if not is_temporary(path) and not name.startswith(("plans/", "runs/", "ledger")):
            listing[name] = len(data := read_bytes(path)), xxhash.xxh3_128_hexdigest(data)
    return listing


def share(ranks: Ranks, corpus: CorpusFolder) -> None:
    """Only what a host lacks or has otherwise: after a restart, most has come from S3."""
    if sum(ranks.gather(ranks.is_first_here)) == 1:
        return
    with ranks.apart():
        mine = _listing(corpus) if ranks.is_first_here else None
    first, *others = ranks.gather(mine, Listing | None)
    assert first
    hosts = {rank: theirs for rank, theirs in enumerate(others, start=1) if theirs is not None}
    for name, facts in first.items():
        if lacking := [rank for rank, theirs in hosts.items() if theirs.get(name) != facts]:
            _send(ranks, corpus.path / name, facts[0], lacking)


def _send(ranks: Ranks, path: Location, size: int, receivers: list[int]) -> None:
    """In two steps, so that a host whose disk fails leaves no other waiting for it."""
    data = torch.empty(size, dtype=torch.uint8)
    with ranks.apart():
        if ranks.is_first:
            data.numpy().data[:] = read_bytes(path)
    with ranks.apart():
        if ranks.is_first:
            for rank in receivers:
                dist.send(data, rank)
        elif ranks.rank in receivers:
            dist.recv(data, 0)
            write_bytes(path, data.numpy().tobytes())
