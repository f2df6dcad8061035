"""What a checkpoint holds of a trainer: the weights, the optimizers' state and fp16's loss scale.

Optimizer state is stored as "parameter:key", such as "lm_head.weight:exp_avg", and is restored
from the names that the checkpoint has, so a new optimizer needs no change here.
The header lists each tensor's type and shape, and holds the plain numbers, including those that an
optimizer keeps in its groups. State of any other kind is refused, and never left out.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, DamagedError
from corpusmill._base.hashing import digest
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.shards import Shard, shard_of, to_local
from corpusmill._run.checkpoint_files import (
    CheckpointReader,
    Number,
    TensorLayout,
    TrainingState,
    not_finite_error,
    restore_weights,
    stored_shards,
)
from corpusmill._run.folder import Run
from corpusmill._train.step import Trainer


def collect_state(trainer: Trainer) -> TrainingState:
    """Gather references to everything that is to be saved. All ranks call this."""
    state = TrainingState(dict(stored_shards(trainer.model)), trainer.scaler.state_dict(), {}, {})
    unsharded: dict[str, Tensor] = {}
    for parameter_name, (parameter, optimizer) in _optimizers_by_parameter(trainer).items():
        for key, value in optimizer.state.get(parameter, {}).items():
            name = f"{parameter_name}:{key}"
            if not isinstance(value, Tensor):
                state.optimizer_numbers[name] = _plain_number(name, value)
                continue
            layout = _layout_of(value, parameter)
            state.optimizer_tensors[name] = layout
            state.tensors[name] = _state_shard(value, layout, parameter)
            if layout.shape is not None:
                unsharded[name] = value
    for group_name, (group, as_built) in _named_groups(trainer).items():
        for key, value in group.items():
            if key not in ("params", "lr") and value is not as_built.get(key):
                name = f"{group_name}:{key}"
                state.optimizer_numbers[name] = _plain_number(name, value)
    if trainer.strategy.shards_weights:
        digests = {name: digest(to_local(tensor).tolist()) for name, tensor in unsharded.items()}
        _require_same_on_all_ranks(digests | state.optimizer_numbers, trainer)
    return state


def restore_state(trainer: Trainer, reader: CheckpointReader) -> None:
    """Load a checkpoint. Nothing remains of an earlier attempt on one that proved damaged."""
    restore_weights(trainer.model, reader)
    _restore_optimizers(trainer, reader)
    if reader.header.scaler:
        trainer.scaler.load_state_dict(reader.header.scaler)
    trainer.strategy.run_pending()


def restore_best(
    model: Any, run: Run, best_step: int, last_step: int, ranks: Ranks, console: Console
) -> int:
    """Load the weights of the best step, or of the last if those are damaged. Return the step."""
    try:
        with ranks.independently():
            restore_weights(model, CheckpointReader(run.checkpoint(best_step)))
    except DamagedError as error:
        console.warn(f"{error} That was the best model, so the last is kept instead.")
        with ranks.independently():
            restore_weights(model, CheckpointReader(run.checkpoint(last_step)))
        return last_step
    return best_step


def _restore_optimizers(trainer: Trainer, reader: CheckpointReader) -> None:
    parameters, groups = _optimizers_by_parameter(trainer), _named_groups(trainer)
    for optimizer in trainer.optimizers:
        optimizer.state.clear()
    for group, as_built in groups.values():
        group.clear()
        group.update(as_built)

    for name, layout in reader.header.optimizer_tensors.items():
        owner, _, key = name.partition(":")
        if owner not in parameters:
            raise reader.mismatch_error(name)
        parameter, optimizer = parameters[owner]
        dtype = getattr(torch, layout.dtype)
        if layout.shape is None:
            tensor = torch.empty_like(parameter, dtype=dtype)
        else:
            tensor = torch.empty(layout.shape, dtype=dtype, device=trainer.device)
        reader.read_into(name, _state_shard(tensor, layout, parameter))
        optimizer.state[parameter][key] = tensor

    for name, number in reader.header.optimizer_numbers.items():
        owner, _, key = name.partition(":")
        if owner in parameters:
            parameter, optimizer = parameters[owner]
            optimizer.state[parameter][key] = number
        elif owner in groups:
            group, _ = groups[owner]
            group[key] = number
        else:
            raise reader.mismatch_error(name)


def _optimizers_by_parameter(
    trainer: Trainer,
) -> dict[str, tuple[nn.Parameter, torch.optim.Optimizer]]:
    """Map the name of each trainable parameter to it and its optimizer, in the model's order."""
    owners = {
        parameter: optimizer
        for optimizer in trainer.optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    for optimizer in trainer.optimizers:
        if any(owners.get(key) is not optimizer for key in optimizer.state):
            raise TypeError(f"{type(optimizer).__name__} has state that is not a parameter's.")
    return {name: (p, owners[p]) for name, p in trainer.model.named_parameters() if p in owners}


def _named_groups(trainer: Trainer) -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    """Map a name for each parameter group to the group as it is now, and as it was built."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    pairs = zip(groups, trainer.groups_as_built, strict=True)
    return {f"group {index}": pair for index, pair in enumerate(pairs)}


def _layout_of(tensor: Tensor, parameter: nn.Parameter) -> TensorLayout:
    is_like_parameter = tensor.dim() > 0 and tensor.shape == parameter.shape
    dtype = str(tensor.dtype).removeprefix("torch.")
    return TensorLayout(dtype, None if is_like_parameter else tuple(tensor.shape))


def _state_shard(tensor: Tensor, layout: TensorLayout, parameter: nn.Parameter) -> Shard:
    if layout.shape is None:
        return shard_of(tensor, like=parameter)
    return Shard(to_local(tensor), None)


def _plain_number(name: str, value: object) -> Number:
    if not isinstance(value, bool | int | float | None):
        raise TypeError(f"The optimizer's {name} is neither a tensor nor a number.")
    if value is not None and not math.isfinite(value):
        raise not_finite_error(name)
    return value


def _require_same_on_all_ranks(values: dict[str, Any], trainer: Trainer) -> None:
    """State that is not sharded like a parameter is saved from rank 0 alone, so all must agree."""
    first, *others = trainer.strategy.ranks.all_gather(values)
    for name in first:
        if any(other.get(name) != first[name] for other in others):
            raise CorpusmillError(
                f"The optimizer's {name} differs between the ranks and is not shaped like its "
                f"parameter, so --parallel {trainer.strategy.name} cannot save it. "
                "Use --parallel ddp."
            )
