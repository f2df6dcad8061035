"""What a training step asks of the hardware, and the answers for one process on a CPU or GPU.

The step knows only `Strategy`. Its subclasses are for several ranks (`distributed` and
`tensor_parallel`), and for TPUs and Gaudi (`_device.accelerators`).
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from corpusmill._model.building import fresh_model
from corpusmill._model.families import family_of
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.shards import move_model

T = TypeVar("T")


class Strategy:
    """One process has all the rows and all the weights."""

    name: str | None = None  # `--parallel` takes this name.
    shards_rows = False
    shards_weights = False
    needs_static_shapes = False  # The device compiles a graph, and another for every new shape.
    backward_scale = 1  # The loss is multiplied by this before the backward pass.

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.data_parallel_rank = ranks.rank if self.shards_rows else 0
        self.data_parallel_size = ranks.world_size if self.shards_rows else 1

    # Before training

    def check_model(self, config: Any) -> None:
        """Refuse a model that cannot be shared in this way."""

    def check_batch_size(self, batch_size: int) -> None:
        """Refuse a batch that cannot be shared in this way."""

    def use_fast_exchange(self, half_dtype: torch.dtype | None) -> None:
        """Turn on what saves time between GPUs. For sharded weights, do so before `build_model`."""

    def connect(self, device: torch.device) -> None:
        """Set up the process group through which tensors travel."""

    def build_model(self, config: Any, seed: int, device: torch.device) -> Any:
        """Build a language model, with this rank's part of it on the device."""
        model = fresh_model(config, seed)
        family_of(config).prepare_for_training(model)
        move_model(model, device)
        return model.train()

    def init_weights(self, model: Any, seed: int) -> None:
        """Give fresh weights to a model that `build_model` has left without any."""

    def exchange_bytes(self, weight_bytes: int) -> int:
        """Return the memory that a step needs for what the ranks exchange."""
        return 0

    def enable_activation_checkpointing(self, model: Any) -> None:
        """Have the backward pass compute activations again. `transformers` has two names for it."""
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})

    def disable_activation_checkpointing(self, model: Any) -> None:
        disable = getattr(model, "activation_checkpointing_disable", None)
        (disable or model.gradient_checkpointing_disable)()

    # Dividing a batch

    def local_rows(self, batch_size: int) -> range:
        """Return this rank's rows of a batch. Of 5 rows, two ranks get 0 to 1, and 2 to 4."""
        rank, size = self.data_parallel_rank, self.data_parallel_size
        return range(batch_size * rank // size, batch_size * (rank + 1) // size)

    def max_local_rows(self, batch_size: int) -> int:
        """Return the most rows that any rank gets of a batch."""
        return math.ceil(batch_size / self.data_parallel_size)

    def max_on_host(self, value: int) -> int:
        """Return the highest of the ranks' values, without using the device."""
        return value

    def sum_on_host(self, value: float) -> float:
        """Add up a number that each rank has measured on its rows, without using the device."""
        return value

    def sum_on_device(self, values: Tensor) -> Tensor:
        """Add up, in place, a tensor that each rank has measured on its rows."""
        return values

    # The forward and backward passes

    def seed(self, number: int) -> None:
        """Seed the generators that dropout draws on."""
        torch.manual_seed(number)

    def scalar(self, value: float) -> Tensor | float:
        """Pass the device a number that changes from step to step."""
        return value

    def forward(self, compute: Callable[[], T]) -> T:
        """Call a function that computes with the model, with its weights made ready."""
        return compute()

    def final_pass(self, parameters: list[nn.Parameter]) -> AbstractContextManager[None]:
        """Wrap the forward and backward pass that completes this rank's gradients."""
        return nullcontext()

    def run_pending(self) -> None:
        """Start the operations that a lazy device has only recorded, without waiting for them."""

    # The update

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Make the gradients those of the whole batch, once all its micro-batches are done."""

    def grad_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        """Return the norm of the whole model's gradient."""
        return nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])

    def clip_gradients(self, parameters: list[nn.Parameter], max_norm: float) -> Tensor:
        """Limit that norm, and return what it was."""
        return nn.utils.clip_grad_norm_(parameters, max_norm)

    def local(self, tensor: Any) -> Tensor:
        """Return the values that this rank holds of a parameter, its gradient or its state."""
        detached: Tensor = tensor.detach()
        return detached

    def stack_in_full(self, tensors: list[Tensor], like: list[nn.Parameter]) -> Tensor:
        """Stack whole tensors of one shape. This rank has the same part of each as of `like`."""
        return torch.stack(tensors)

    def local_part(self, full: Tensor, like: nn.Parameter) -> Tensor:
        """Return the same part of a whole tensor as this rank holds of a parameter."""
        return full
