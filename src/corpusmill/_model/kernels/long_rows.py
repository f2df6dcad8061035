"""Longformer and BigBird with attention of our own, whose memory is linear in the row length.

Their `transformers` classes take no attention function from outside, and build masks that grow with
the square of the length. So their embeddings and layers are called from here. The results differ
from theirs only at padding, which nothing reads.

Their stock attention fails in half precision, so the guards at the end are put around it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from corpusmill._model.kernels.attention import Attention, Pattern, Pieces, attend_in_blocks

_MASKED_SCORE = -10000.0  # `transformers` adds this to the scores of BigBird's padding.
_LENGTHS_OF_THE_PAPER = (1024, 3072, 4096)  # BigBird draws its random blocks otherwise for these.


def longformer_hidden_states(
    model: Any, inputs: dict[str, Any], attend: Attention, pieces: Pieces
) -> Tensor:
    hidden = _embed(model, inputs)
    for layer in model.encoder.layer:
        hidden = _first(layer(hidden, attention_mask=(attend, pieces)))
    return hidden


def longformer_attention(
    module: Any, hidden: Tensor, attention_mask: tuple[Attention, Pieces], **_: Any
) -> tuple[Tensor]:
    """Stand in for `LongformerSelfAttention.forward`, on rows without global tokens."""
    attend, pieces = attention_mask
    query, key, value = (
        projection(hidden).view(-1, module.num_heads, module.head_dim)
        for projection in (module.query, module.key, module.value)
    )
    dropout = module.dropout if module.training else 0.0
    pattern = Pattern(False, module.one_sided_attn_window_size, None, dropout)
    return (attend(query, key, value, pieces, pattern).reshape(hidden.shape),)


class _SparseLayout(NamedTuple):
    """What one layer of BigBird attends to."""

    mask: Tensor  # It is (row, token), and 0 on padding.
    key_blocks: Tensor  # It is (head, query block, key block), without the two global query blocks.


def bigbird_hidden_states(model: Any, inputs: dict[str, Any]) -> Tensor:
    hidden, size = _embed(model, inputs), model.config.block_size
    mask = functional.pad(inputs["attention_mask"], (0, -hidden.shape[1] % size))
    for layer in model.encoder.layer:
        attention = layer.attention.self
        known = vars(attention).setdefault("known_key_blocks", {})
        key = mask.shape[1], attention.training, mask.device
        if key not in known:
            known[key] = _key_blocks(attention, mask.shape[1]).to(mask.device)
        hidden = _first(layer(hidden, blocked_encoder_mask=_SparseLayout(mask, known[key])))
    return hidden


def _key_blocks(module: Any, length: int) -> Tensor:
    """List for each query block the first, the last, itself with its neighbours, and random ones.

    The random ones depend only on the layer. Outside training they are all the first block.
    """
    size, heads, count = module.block_size, module.num_attention_heads, module.num_random_blocks
    last = length // size - 1
    with _preserve_numpy_rng():
        np.random.seed(module.seed)
        if length in _LENGTHS_OF_THE_PAPER:
            draw, most = module._bigbird_block_rand_mask, module.max_seqlen  # noqa: SLF001
            random = [draw(most, most, size, size, count, 1024)[: last - 1] for _ in range(heads)]
        else:
            plan = module._get_rand_attn_plan(length, size, count)  # noqa: SLF001
            draw = module._bigbird_block_rand_mask_with_head  # noqa: SLF001
            random = draw(length, length, size, size, heads, *plan)
    fixed = torch.tensor([[0, last, block - 1, block, block + 1] for block in range(1, last)])
    return torch.cat([fixed.expand(heads, -1, -1), torch.from_numpy(np.stack(random)).long()], 2)


def bigbird_attention(module: Any, hidden: Tensor, *masks: Any, **_: Any) -> tuple[Tensor, None]:
    """Stand in for `BigBirdBlockSparseAttention.forward`. Its last mask is our layout."""
    mask, key_blocks = masks[-1]
    (rows, length, _width), size = hidden.shape, module.block_size
    heads, padded = module.num_attention_heads, mask.shape[1]
    if padded > length:
        hidden = functional.pad(hidden, (0, 0, 0, padded - length))
    query, key, value = (
        projection(hidden).view(rows, padded, heads, -1).transpose(1, 2)
        for projection in (module.query, module.key, module.value)
    )
    bias = (1 - mask).to(query.dtype) * _MASKED_SCORE
    first, middle, last = query.split([size, padded - 2 * size, size], dim=2)

    # The first and the last block attend to every token.
    ends = attend_in_blocks(torch.cat([first, last], 2), key, value, bias[:, None, None])

    # Every other block of every head is taken as a head of its own, with the keys that it sees.
    blocks, channels = padded // size, query.shape[-1]
    seen = key_blocks.shape[2] * size
    of_head = torch.arange(heads, device=hidden.device)[:, None, None] * blocks
    indices = (key_blocks + of_head).flatten()
    keys, values = (
        x.reshape(rows, heads * blocks, -1).index_select(1, indices).view(rows, -1, seen, channels)
        for x in (key, value)
    )
    biases = bias.view(rows, blocks, size)[:, key_blocks]
    # The second block has the first as a neighbour, and must not see it twice. So too at the end.
    biases[:, :, 0, 0] = _MASKED_SCORE
    biases[:, :, -1, 1] = _MASKED_SCORE
    attended = attend_in_blocks(
        middle.reshape(rows, -1, size, channels), keys, values, biases.view(rows, -1, 1, seen)
    )

    parts = ends[:, :, :size], attended.reshape(middle.shape), ends[:, :, size:]
    joined = torch.cat([part.transpose(1, 2) for part in parts], 1)
    return joined.flatten(2)[:, :length], None


def _embed(model: Any, inputs: dict[str, Any]) -> Tensor:
    hidden: Tensor = model.embeddings(
        input_ids=inputs["input_ids"], position_ids=inputs["position_ids"]
    )
    return hidden


def _first(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Some releases of `transformers` have a layer return a tuple."""
    return output[0] if isinstance(output, tuple) else output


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
        with _preserve_numpy_rng(), torch.autocast(hidden.device.type, enabled=False):
            return forward(hidden.float(), *args, **kwargs)

    attention.forward = guarded


@contextmanager
def _preserve_numpy_rng() -> Iterator[None]:
    state = np.random.get_state()
    try:
        yield
    finally:
        np.random.set_state(state)
