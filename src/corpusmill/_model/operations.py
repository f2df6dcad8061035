"""Counting the arithmetic that training needs, for comparison with a device's matrix rate."""

from typing import Any

import torch

from corpusmill._model.configs import depth_and_width
from corpusmill._model.families import Batch, family_of


def operations_per_token(model: Any, rows: Batch, target_share: float) -> float:
    """Count only useful products: no padding, no repeated passes and no masked scores.

    A weight costs 6 operations in the forward and backward passes, and a key 12 for each channel.
    """
    output = model.get_output_embeddings().weight
    in_layers = sum(
        parameter.numel()
        for name, parameter in model.named_parameters()
        if parameter.dim() == 2
        and parameter.requires_grad
        and any(map(str.isdigit, name.split(".")))
    )
    layers, width = depth_and_width(model.config)
    keys = _mean_keys(model.config, rows)
    return float(6 * (in_layers + target_share * output.numel()) + 12 * layers * width * keys)


def _mean_keys(config: Any, rows: Batch) -> float:
    """Return about how many keys a query sees, on average over the tokens and the layers."""
    family = family_of(config)
    earlier = rows["position_ids"][rows["attention_mask"].bool()].to(torch.float32).mean().item()
    return family.keys_per_query(config, (2 if family.is_masked else 1) * earlier + 1)
