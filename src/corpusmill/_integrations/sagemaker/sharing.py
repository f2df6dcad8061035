"""The hosts have no disk in common, so the first one sends its corpus to the others."""

import os

import torch
import torch.distributed as dist
import xxhash

from corpusmill._base.files import Location, is_temporary, read_bytes, write_bytes
from corpusmill._parallel.ranks import Ranks
from corpusmill._store.folder import CorpusFolder

_NOT_SENT = ("plans/", "runs/", "ledger", "attributes/", "curation/")
Listing = dict[str, tuple[int, str]]  # It maps each file's name to its size and hash.


def _listing(corpus: CorpusFolder) -> Listing:
    listing = {}
    for path in corpus.own_files():
        name = os.path.relpath(str(path), str(corpus.path))
        if not is_temporary(path) and not name.startswith(_NOT_SENT):
            data = read_bytes(path)
            listing[name] = len(data), xxhash.xxh3_128_hexdigest(data)
    return listing


def send_corpus(ranks: Ranks, corpus: CorpusFolder) -> None:
    """Send each host only the files that differ there. After a restart, most come from S3."""
    if not ranks.spans_machines():
        return
    with ranks.independently():
        listing = _listing(corpus) if ranks.is_local_rank0 else None
    wanted, *others = ranks.all_gather(listing, Listing | None)
    assert wanted
    hosts = {rank: found for rank, found in enumerate(others, start=1) if found is not None}
    for name, (size, checksum) in wanted.items():
        receivers = [rank for rank, found in hosts.items() if found.get(name) != (size, checksum)]
        if receivers:
            _send(ranks, corpus.path / name, size, receivers)


def _send(ranks: Ranks, path: Location, size: int, receivers: list[int]) -> None:
    """Read first and send afterwards, so that a disk that fails leaves no host waiting."""
    data = torch.empty(size, dtype=torch.uint8)
    with ranks.independently():
        if ranks.is_rank0:
            data.numpy().data[:] = read_bytes(path)
    with ranks.independently():
        if ranks.is_rank0:
            for rank in receivers:
                dist.send(data, rank)
        elif ranks.rank in receivers:
            dist.recv(data, 0)
            write_bytes(path, data.numpy().tobytes())
