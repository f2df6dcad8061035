"""What a trainer is built for. It names no corpus, run or command, so a timing needs none."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from corpusmill._train.optimizers import Optimizer
from corpusmill._train.step import Loss


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The model, and the work of one step."""

    config: dict[str, Any]
    objective: Callable[[bool], Loss]  # It is told whether the device needs static shapes.
    optimizer: Optimizer
    batch_size: int
    seq_len: int
    mean_length: int  # So many tokens of a row are computed, where its padding is not.
    # This share of the tokens gets logits over the vocabulary. It is None under another head.
    target_share: float | None
    # It is given the device, and the type for frozen matrices. Without it, the strategy builds a
    # language model.
    build_model: Callable[[torch.device, torch.dtype], Any] | None = None
    has_frozen_matrices: bool = False
    compares_rows: bool = False  # All micro-batches but one then take a second pass.
    unsuited_kernels: Mapping[str, str] = field(default_factory=dict)  # Each has its reason.
    seed: int = 0
    earlier_steps: int = 0


class DeviceOptions(NamedTuple):
    """What the user has said of how to compute. The rest is chosen on the device."""

    device: str = "auto"
    precision: str = "auto"
    kernels: str = "auto"
    micro_batch_size: int | None = None
    device_memory: int | None = None


class TrialBudget(NamedTuple):
    """How long a trainer will work, and so which trials are repaid. An endless run repays all."""

    steps: int | None = None
    steps_done: int = 0
    seconds: float = math.inf
    may_compile: bool = True
    reuses_verdicts: bool = True

    @property
    def steps_left(self) -> float:
        return math.inf if self.steps is None else self.steps - self.steps_done
