"""What `eval --test` asks of each kind of model."""

from abc import ABC, abstractmethod

import torch

from corpusmill._tasks.scorecard import Scorecard


class JobTest(ABC):
    """One model and one file. Making it reads the file, so that mistakes show before any work."""

    step: int | None = None
    parameters = 0
    is_limited: bool  # --limit has left out some of the file.

    @abstractmethod
    def score(self, device: torch.device) -> Scorecard: ...
