"""Fresh weights for a model that is never whole, equal to those that one process draws.

The weights follow from one stream of random numbers that runs through the whole model, in an order
that only `transformers` knows. So every rank lets it build the model, but only the parameter that
it is working on has memory. When it turns to another, the rank keeps its part and frees the rest.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode

from corpusmill._train.models import fresh_model
from corpusmill._train.shards import Shard, shard_of


@contextmanager
def _each_new_parameter(meet: Callable[[nn.Parameter], Any]) -> Iterator[None]:
    with register_module_parameter_registration_hook(lambda module, name, new: meet(new)):
        yield


def _skeleton(config: Any) -> tuple[Any, list[nn.Parameter]]:
    made = []

    def hollow(new: nn.Parameter) -> nn.Parameter:
        if not new.is_meta:  # else it is being tied
            made.append(new := nn.Parameter(new.to("meta"), new.requires_grad))
        return new

    with _each_new_parameter(hollow):
        return fresh_model(config, 0), made


def skeleton(config: Any) -> Any:
    """The model with its buffers, and parameters that have only a shape."""
    return _skeleton(config)[0]


class _OneAtATime(TorchDispatchMode):
    def __init__(self, shards: list[Shard | None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._coming = iter(shards)  # in the order of their making
        self._known: dict[torch.UntypedStorage, tuple[Tensor, Shard | None]] = {}
        self._met: set[nn.Parameter] = set()
        self._open: set[torch.UntypedStorage] = set()

    def meet(self, new: nn.Parameter) -> None:
        if new not in self._met:  # else it is being tied
            self._met.add(new)
            self._known[new.untyped_storage()] = new.detach(), next(self._coming)
            self._open.add(new.untyped_storage())

    def keep_open(self, wanted: set[torch.UntypedStorage]) -> None:
        closing, opening, self._open = self._open - wanted, wanted - self._open, wanted
        for storage in closing:
            whole, shard = self._known[storage]
            if shard:
                shard.fill(whole)
            storage.resize_(0)
        for storage in opening:
            whole, shard = self._known[storage]
            storage.resize_(whole.nbytes)
            if shard:
                shard.spread(whole)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        used = {arg.untyped_storage() for arg in args if isinstance(arg, Tensor)}
        if used := {storage for storage in used if storage in self._known}:
            self.keep_open(used)
        return func(*args, **kwargs or {})


def draw_weights(model: Any, seed: int) -> None:
    """A rank needs room in the host's memory for the largest matrix, and no more."""
    bare, made = _skeleton(model.config)
    names = {parameter: name for name, parameter in bare.named_parameters()}
    # One that tying replaces has no name, but takes its random numbers all the same.
    mode = _OneAtATime(
        [shard_of(model.get_parameter(names[p])) if p in names else None for p in made]
    )
    with mode, _each_new_parameter(mode.meet):
        fresh_model(model.config, seed)
    mode.keep_open(set())
