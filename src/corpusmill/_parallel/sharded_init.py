"""Fresh weights for a sharded model, equal to those that a single process would draw.

The usual way is to build on `meta` and then initialise each shard, but that gives other weights.
A single process takes them from one stream of random numbers, on which each layer's constructor
draws, and then `transformers`' own initialisation, in an order that only that library knows.
Nothing is drawn on `meta`, so the stream would be at another place for every matrix.

So every rank lets `transformers` build the whole model on the CPU, but only the parameter that an
operation is touching has memory. When the next operation touches another, the rank copies out its
shard of the first and frees it. A rank needs room on the host for the largest matrix, and no more.

No other stage holds the whole model either. The files of --init are memory-mapped, and each rank
copies its part. Each writes its own shard of a checkpoint, and reads what overlaps its part. The
first rank collects the finished model and writes it, 1 GiB at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode

from corpusmill._model.building import fresh_model
from corpusmill._parallel.shards import Shard, shard_of


def meta_model(config: Any) -> Any:
    """Build a model whose parameters are on `meta` and whose buffers are real."""
    return _meta_model_and_parameters(config)[0]


def init_sharded_weights(model: Any, seed: int) -> None:
    """Fill this rank's shards with their part of the weights of `fresh_model(config, seed)`."""
    template, parameters = _meta_model_and_parameters(model.config)
    names = {parameter: name for name, parameter in template.named_parameters()}
    # A parameter that tying replaces has no name, but takes its random numbers all the same.
    shards = [shard_of(model.get_parameter(names[p])) if p in names else None for p in parameters]
    mode = _AllocateOnUse(shards)
    with mode, _on_new_parameter(mode.track):
        fresh_model(model.config, seed)
    mode.allocate_only(set())


@contextmanager
def _on_new_parameter(hook: Callable[[nn.Parameter], Any]) -> Iterator[None]:
    """Call the hook whenever a module is given a parameter. It may return one to use instead."""
    with register_module_parameter_registration_hook(lambda module, name, new: hook(new)):
        yield


def _meta_model_and_parameters(config: Any) -> tuple[Any, list[nn.Parameter]]:
    """Also return every parameter that was made on the way, in order."""
    parameters = []

    def to_meta(parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta:  # It was made earlier, and is now being tied.
            return parameter
        parameters.append(nn.Parameter(parameter.to("meta"), parameter.requires_grad))
        return parameters[-1]

    with _on_new_parameter(to_meta):
        return fresh_model(config, 0), parameters


class _AllocateOnUse(TorchDispatchMode):
    """Gives memory only to the parameters that the latest operation on any of them has used."""

    def __init__(self, shards: list[Shard | None]) -> None:
        """`shards` says where each parameter's values go, in the order in which they are made."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._shards = iter(shards)
        self._seen: set[nn.Parameter] = set()
        self._tracked: dict[torch.UntypedStorage, tuple[Tensor, Shard | None]] = {}
        self._allocated: set[torch.UntypedStorage] = set()

    def track(self, parameter: nn.Parameter) -> None:
        if parameter in self._seen:  # It is being tied.
            return
        self._seen.add(parameter)
        self._tracked[parameter.untyped_storage()] = parameter.detach(), next(self._shards)
        self._allocated.add(parameter.untyped_storage())

    def allocate_only(self, wanted: set[torch.UntypedStorage]) -> None:
        to_free, to_allocate = self._allocated - wanted, wanted - self._allocated
        self._allocated = wanted
        for storage in to_free:
            full, shard = self._tracked[storage]
            if shard:
                shard.copy_from(full)
            storage.resize_(0)
        for storage in to_allocate:
            full, shard = self._tracked[storage]
            storage.resize_(full.nbytes)
            if shard:
                shard.copy_into(full)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        storages = (arg.untyped_storage() for arg in args if isinstance(arg, Tensor))
        used = {storage for storage in storages if storage in self._tracked}
        if used:
            self.allocate_only(used)
        return func(*args, **kwargs or {})
