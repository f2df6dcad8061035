"""One vector for each row of a batch: the model's last states, pooled."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from corpusmill._model.families import Batch, family_of

_CPU_TOKENS, _GPU_TOKENS = 1024, 16384
_MOST_PADDING = 0.1  # A group ends where the next row would bring its padding over this share.


class Window(NamedTuple):
    """As much of a text as a model reads at once, framed and with its prompt."""

    ids: NDArray[np.int32]
    unpooled: int  # So many tokens at the start are a prompt that the vector leaves out.
    start: int  # These are the window's characters in the text.
    stop: int


def collate(windows: Sequence[Window], pad: int) -> Batch:
    lengths = torch.tensor([len(window.ids) for window in windows])
    ids = np.full((len(windows), int(lengths.max())), pad, np.int64)
    for row, window in zip(ids, windows, strict=True):
        row[: len(window.ids)] = window.ids
    positions = torch.arange(ids.shape[1])
    is_text = positions < lengths[:, None]
    is_pooled = is_text & (positions >= torch.tensor([[window.unpooled] for window in windows]))
    return {
        "input_ids": torch.from_numpy(ids),
        "attention_mask": is_text.long(),
        "is_pooled": is_pooled,
    }


def groups_by_length(lengths: Sequence[int], device: torch.device) -> Iterator[slice]:
    """Split rows, which come longest first, into those that are best computed together."""
    is_cpu = device.type == "cpu"
    most = _CPU_TOKENS if is_cpu else _GPU_TOKENS
    start = tokens = 0
    for row, length in enumerate(lengths):
        padded = (row + 1 - start) * lengths[start]
        # A small group costs more than some padding does.
        is_wasteful = padded > most // 4 and tokens + length < (1 - _MOST_PADDING) * padded
        if row > start and (padded > most or is_wasteful):
            yield slice(start, row)
            start, tokens = row, 0
        tokens += length
    yield slice(start, len(lengths))


def _choose_attention(model: Any) -> None:
    """In half precision on a CPU, the fused kernel takes twice as long as the plain products."""
    present = model.config._attn_implementation  # noqa: SLF001
    stock = vars(model).setdefault("stock_attention", present)
    wanted = "eager" if model.device.type == "cpu" and torch.is_autocast_enabled("cpu") else stock
    if wanted != present:
        model.set_attn_implementation(wanted)


def text_vectors(model: Any, batch: Batch, pooling: str) -> Tensor:
    """Run a model below any head on rows that are padded at their ends. Return unit vectors."""
    family, ids, mask = family_of(model.config), batch["input_ids"], batch["attention_mask"]
    family.fit_attention(model, ids.shape[1])
    _choose_attention(model)
    options = {} if family.is_masked else {"use_cache": False}
    states = model.base_model(input_ids=ids, attention_mask=mask, **options).last_hidden_state
    states, is_pooled = states.float(), batch["is_pooled"]
    if pooling == "mean":
        vectors = (states * is_pooled[..., None]).sum(1)
    elif pooling == "max":
        vectors = states.masked_fill(~is_pooled[..., None], -torch.inf).amax(1)
    else:
        position = is_pooled.int().argmax(1) if pooling == "cls" else mask.sum(1) - 1
        vectors = states.take_along_dim(position[:, None, None], 1)[:, 0]
    return torch.nn.functional.normalize(vectors, dim=1)
