"""Counting the arithmetic that training needs, for comparison with a device's matrix rate."""

from typing import Any

import numpy as np
import torch

from corpusmill._model.configs import depth_and_width
from corpusmill._model.families import Batch, BigBird, family_of


def operations_per_token(model: Any, rows: Batch, target_share: float) -> float:
    """Count only useful products: no padding, no recomputation and no masked scores.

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
    keys: float = (2 if family.is_masked else 1) * earlier + 1
    if isinstance(family, BigBird) and config.attention_type == "block_sparse":
        return float(min(keys, (7 + config.num_random_blocks) * config.block_size))
    window = getattr(config, "attention_window", None) or getattr(config, "local_attention", None)
    windows = np.array(window or getattr(config, "sliding_window", None) or keys, float)
    near = min(keys, float(windows.mean()))
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    return sum(near if "sliding" in kind else keys for kind in kinds) / len(kinds)
