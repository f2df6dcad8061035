"""Mixtures of experts: the load-balancing loss, and how much of it a configuration asks for.

Without that loss a router learns to send most tokens to a few experts, and the rest go to waste.
`transformers` computes it, and returns it as `aux_loss` if it is asked for the routers' logits.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional

from corpusmill._model.families import Batch, family_of

_COUNT_NAMES = ("num_local_experts", "num_experts", "moe_num_experts", "n_routed_experts")
_WEIGHT_NAMES = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


def router_loss_weight(config: Any) -> float | None:
    """Return None for a dense model, and for experts that are balanced in some other way."""
    if not family_of(config).returns_router_loss(config):
        return None
    text = config.get_text_config()
    holder = getattr(text, "ffn_config", text)  # DBRX keeps these values apart.

    def first_of(names: tuple[str, ...]) -> Any:
        return next(filter(None, (getattr(holder, name, None) for name in names)), 0)

    weight = first_of(_WEIGHT_NAMES)
    return float(weight) if weight and first_of(_COUNT_NAMES) not in (0, 1) else None


def losses_with_router(model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """Run the model. Return each target's loss, and the load-balancing loss of all the tokens."""
    inputs = family_of(model.config).inputs(batch, model.config)
    output = model(**inputs, output_router_logits=True)
    logits = output.logits.flatten(0, 1).index_select(0, batch["target_indices"]).float()
    return functional.cross_entropy(logits, batch["targets"], reduction="none"), output.aux_loss


def with_router_loss(
    sums: dict[str, Tensor], router_loss: Tensor, weight: float
) -> dict[str, Tensor]:
    """Add its gradient to the loss but not its value, which then compares with a dense model's."""
    only_gradient = router_loss - router_loss.detach()
    return sums | {"loss": sums["loss"] + weight * only_gradient, "router_loss": router_loss}
