"""How this process was started, as torchrun's environment tells it. It needs no torch."""

import os
from typing import NamedTuple

from corpusmill._base.errors import CorpusmillError


class RankError(CorpusmillError):
    """A failure that the other ranks could not be told of, or the loss of one of them."""


class Launch(NamedTuple):
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0  # on this machine


def launch() -> Launch | None:
    values = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    return Launch(*map(int, values)) if all(map(str.isdecimal, values)) else None
