"""Guards around the stock attention of Longformer and BigBird, which fail in half precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor


def guard_longformer(attention: Any) -> None:
    """Zero the queries of padding in fp16, which changes no result.

    Their keys are all masked by adding fp16's lowest number, which a score of -16 turns into minus
    infinity. A softmax over nothing else gives NaN gradients, whatever the loss scale.
    """
    forward = attention.forward

    def guarded(hidden: Tensor, *args: Any, is_index_masked: Tensor, **kwargs: Any) -> Any:
        def zero_padding(module: Any, inputs: Any, query: Tensor) -> Tensor:
            if query.dtype != torch.float16:
                return query
            return query.masked_fill(is_index_masked.T[:, :, None], 0)

        with attention.query.register_forward_hook(zero_padding):
            return forward(hidden, *args, is_index_masked=is_index_masked, **kwargs)

    attention.forward = guarded


def guard_bigbird(attention: Any) -> None:
    """Its sparse attention crashes under autocast, and reseeds NumPy's global generator."""
    forward = attention.forward

    def guarded(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        with preserve_numpy_rng(), torch.autocast(hidden.device.type, enabled=False):
            return forward(hidden.float(), *args, **kwargs)

    attention.forward = guarded


@contextmanager
def preserve_numpy_rng() -> Iterator[None]:
    state = np.random.get_state()
    try:
        yield
    finally:
        np.random.set_state(state)
