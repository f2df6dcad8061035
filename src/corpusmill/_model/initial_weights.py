"""The tuned recipe's initial weights: ordinary weights of a stock model, but not all random.

From random weights, a masked model learns which words a document has and then stalls, often for
tens of millions of tokens, until its attention finds the neighbouring words. Here four heads of
each layer start on a neighbour. All of it is then trained like any other weight.

With a position table, the first channels of the embeddings hold pairs of cosine and sine of the
position. A key copies these waves, and a query turns them by the angles of its head's offset, so
their product is largest at that offset. A rotary model turns queries and keys by itself. It needs
only something to turn, so there the same channels hold a constant.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from corpusmill._base.hashing import seed_of
from corpusmill._model.building import Edit
from corpusmill._model.families import family_of
from corpusmill._model.neighbours import vectors_from_neighbours

_DEVIATION = 0.68  # A matrix is drawn with this deviation, over the root of the width.
# Token vectors that already mean something are larger, so that the first updates do not bury them.
_INFORMED_SCALE = 2.2
_NOISE = 0.1  # It tells apart the tokens that have the same neighbours.
_AMPLITUDE = 3.0  # The waves are this many deviations high, or the first updates drown them.
_FASTEST = 0.6 * math.pi  # The fastest wave turns by this angle from one position to the next.
_MARGIN = 4.0  # A head's score is this much higher at its offset than one position further.
_OFFSETS = {True: (-1, 1, -2, 2), False: (-1, -1, -2, -3)}  # The key is `is_masked`.

# A causal model's layers start by passing their input on. Masked models learn more slowly so.
_STARTING_AT_ZERO = ("c_proj", "o_proj", "down_proj", "token_type_embeddings")
# Their layers add noise instead, which must not grow with the depth, or it buries the waves.
_SHRINKING_WITH_DEPTH = ("output.dense", "Wo", "out_lin", "lin2")
_POSITION_TABLES = ("wpe", "position_embeddings")
_OUTPUTS_OF_LAYERS = (*_STARTING_AT_ZERO, *_SHRINKING_WITH_DEPTH)


@torch.no_grad()
def set_initial_weights(model: Any, seed: int, token_counts: Tensor, edit: Edit) -> None:
    """Replace a fresh model's matrices. An output bias starts at the tokens' frequencies."""
    if family_of(model.config).is_generic:
        return
    start = _Start(model)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            with edit(parameter) as matrix:
                generator = torch.Generator().manual_seed(seed_of("weights", seed, name))
                matrix.normal_(0, start.deviation, generator=generator)
                start.arrange(name.removesuffix(".weight"), matrix)
    set_output_bias(model, token_counts, edit)


@torch.no_grad()
def set_token_vectors(
    model: Any, text: Tensor, seed: int, edit: Edit, carried: Tensor | None = None
) -> None:
    """Follow `set_initial_weights` with vectors that tell which tokens have like neighbours.

    `carried` are a trained model's vectors, with a mean square of 1. They count as much.
    """
    start, table = _Start(model), model.get_input_embeddings().weight
    shape = model.config.vocab_size, model.config.hidden_size - start.channels
    seed, length = seed_of("vectors", seed), math.sqrt(shape[1])
    others = _NOISE * torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    if carried is not None:
        others[:, : carried.shape[1]] += carried
    ids, vectors = vectors_from_neighbours(text, others, seed)
    mixed = functional.normalize(length * vectors + others[ids], dim=1)
    with edit(table) as matrix:
        matrix[ids, start.channels :] = start.deviation * length * mixed
    for name, parameter in model.named_parameters():
        if parameter is table or name.removesuffix(".weight").endswith(_POSITION_TABLES):
            with edit(parameter) as matrix:
                matrix *= _INFORMED_SCALE


@torch.no_grad()
def set_output_bias(model: Any, token_counts: Tensor, edit: Edit) -> None:
    bias = getattr(model.get_output_embeddings(), "bias", None)
    if bias is not None:
        with edit(bias) as vector:
            if vector.shape == token_counts.shape:  # DeBERTa names another layer as its output.
                smoothed = token_counts + 0.5
                vector.copy_((smoothed / smoothed.sum()).log())


@torch.no_grad()
def pass_on_from_layer(model: Any, first: int, edit: Edit) -> None:
    """Have the layers from this one on add nothing at first to what those below them give."""
    for name, parameter in model.named_parameters():
        is_output = name.removesuffix(".weight").endswith(_OUTPUTS_OF_LAYERS)
        if is_output and (layer := layer_number(name)) is not None and layer >= first:
            with edit(parameter) as matrix:
                matrix.zero_()


def layer_number(name: str) -> int | None:
    """Return the layer that a weight of this name is in, if it is in one."""
    return next((int(part) for part in name.split(".") if part.isdigit()), None)


def free_channels(model: Any, is_tuned: bool) -> tuple[int, float]:
    """Return the first channel from which fresh token vectors are random, and their deviation."""
    if is_tuned and not family_of(model.config).is_generic:
        start = _Start(model)
        return start.channels, start.deviation
    return 0, getattr(model.config, "initializer_range", 0.02)


class _Start:
    """Knows which numbers of which matrices are not to be random."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._config = config = model.config
        self._family = family_of(config)
        self._width = config.hidden_size
        self._head_width = getattr(config, "head_dim", self._width // config.num_attention_heads)
        self._pairs = max(1, min(self._head_width, self._width) // 4)
        self.channels = 2 * self._pairs
        self.deviation = _DEVIATION / math.sqrt(self._width)

    def arrange(self, name: str, matrix: Tensor) -> None:
        width = self._width
        if name.endswith(_STARTING_AT_ZERO):
            matrix.zero_()
        elif name.endswith(_SHRINKING_WITH_DEPTH):
            matrix.mul_(min(1, math.sqrt(2 / self._config.num_hidden_layers)))
        elif name.endswith(_POSITION_TABLES):
            self._write_waves(matrix)
        elif name.endswith(("wte", "word_embeddings", "embed_tokens", "tok_embeddings")):
            height = _AMPLITUDE * self.deviation if self._family.is_rotary else 0
            matrix[:, : self.channels] = height * self._constant()
        elif name.endswith(("attn.c_attn", "Wqkv")):
            fused = matrix.T if name.endswith("c_attn") else matrix
            self._aim(name, fused[:width], self._offsets())
            self._aim(name, fused[width : 2 * width], [0] * len(self._offsets()))
        elif name.endswith(("self.query", "q_proj", "q_lin")):
            self._aim(name, matrix, self._offsets())
        elif name.endswith(("self.key", "k_proj", "k_lin")):
            self._aim(name, matrix, [0] * len(self._offsets()))

    def _offsets(self) -> list[int]:
        return list(_OFFSETS[self._family.is_masked])

    def _constant(self) -> Tensor:
        """Its signs alternate, since a layer norm would take away a common value."""
        return torch.tensor([1.0, -1.0]).repeat(self._pairs) / math.sqrt(2)

    def _table_rates(self) -> Tensor:
        """Each wave fits a whole number of times, so a table that is repeated has no seam."""
        length = self._config.max_position_embeddings - self._family.first_position(self._config)
        most = max(1.0, length * _FASTEST / (2 * math.pi))
        cycles: Tensor = most ** torch.linspace(1, 0, self._pairs)
        return cycles.round() * (2 * math.pi / int(length))

    def _rotary_rates(self, name: str) -> Tensor:
        layer = layer_number(name)
        # ModernBERT's local and global layers turn at different rates.
        kinds = self._config.layer_types if self._family.is_masked else None
        rotary = self._model.base_model.rotary_emb
        rates: Tensor = getattr(rotary, f"{kinds[layer]}_inv_freq" if kinds else "inv_freq")
        return rates[: self._pairs].float().cpu()

    def _write_waves(self, table: Tensor) -> None:
        first = self._family.first_position(self._config)
        angles = torch.arange(len(table) - first)[:, None] * self._table_rates()
        waves = torch.cat([angles.cos(), angles.sin()], dim=1)
        table.zero_()
        table[first:, : self.channels] = _AMPLITUDE * self.deviation * waves

    def _aim(self, name: str, projection: Tensor, offsets: list[int]) -> None:
        """Make the first heads of a query or key stand for the positions so far from their own."""
        pairs, is_rotary = self._pairs, self._family.is_rotary
        rates = self._rotary_rates(name) if is_rotary else self._table_rates()
        # The norm before the attention scales an embedding to a mean square of 1.
        others = self._width - self.channels
        pair_square = self._width * _AMPLITUDE**2 / (pairs * _AMPLITUDE**2 + others)
        sharpness = max(float((1 - rates.cos()).sum()), 0.1) / math.sqrt(self._head_width)
        gain = math.sqrt(_MARGIN / (sharpness * pair_square))
        # A rotary model pairs each of a head's channels with the one half a head further.
        second = self._head_width // 2 if is_rotary else pairs
        heads = projection.unflatten(0, (-1, self._head_width))  # type: ignore[no-untyped-call]
        for head, offset in zip(heads, offsets, strict=False):
            cos, sin = (offset * rates).cos(), (offset * rates).sin()
            if is_rotary:
                head[:pairs] = head[second : second + pairs] = 0
                read = self._constant() / pairs
                first_rows, second_rows = cos[:, None] * read, sin[:, None] * read
            else:
                first_rows = torch.cat([cos.diag(), -sin.diag()], dim=1)
                second_rows = torch.cat([sin.diag(), cos.diag()], dim=1)
            head[:pairs, : self.channels] = gain * first_rows
            head[second : second + pairs, : self.channels] = gain * second_rows
