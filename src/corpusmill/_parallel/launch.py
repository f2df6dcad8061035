"""How this process was started. The command line needs that too, so this imports no torch."""

import os
from typing import NamedTuple

from corpusmill._base.errors import CorpusmillError


class RankError(CorpusmillError):
    """Raised for a failure that the other ranks could not be told of, or when one is lost."""


class Launch(NamedTuple):
    """A process's place in its job."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # This counts only the ranks on this machine.


def launch() -> Launch | None:
    """Read the variables that torchrun sets. Return None if they are not there."""
    values = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    return Launch(*map(int, values)) if all(map(str.isdecimal, values)) else None
