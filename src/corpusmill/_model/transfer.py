"""Carrying a trained model's weights into one with another vocabulary, depth or width.

`pieces` has, for each of the new model's tokens, the source's tokens that write the same text.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from corpusmill._model.building import Edit, copy_weights
from corpusmill._model.configs import depth_and_width
from corpusmill._model.initial_weights import free_channels, pass_on_from_layer

Pieces = Sequence[Sequence[int]]


def carried_rows(table: Tensor, pieces: Pieces) -> Tensor:
    """Return a row for each token: the source's own, or the mean of its pieces' rows.

    A mean of several rows is shorter than they are, so it gets their mean length back. A token
    without pieces gets the mean of all the others. Of the table, only the rows in use are read.
    """
    pieces = [[id for id in own if id < len(table)] for own in pieces]
    sizes = torch.tensor(list(map(len, pieces)))
    rows = torch.zeros(len(pieces), *table.shape[1:]).reshape(len(pieces), -1)
    lengths = torch.zeros(len(pieces))
    for place in range(int(sizes.max())):
        having = (sizes > place).nonzero().squeeze(1)
        for part in having.split(1024):  # type: ignore[no-untyped-call]
            found = table[[pieces[id][place] for id in part.tolist()]].float().view(len(part), -1)
            rows[part] += found
            lengths[part] += found.norm(dim=1)
    is_mean = sizes > 1
    scale = lengths / rows.norm(dim=1).clamp(min=1e-12) if table.dim() > 1 else 1
    rows *= torch.where(is_mean, scale / sizes, 1)[:, None]
    rows[sizes == 0] = rows.sum(0) / max(1, int((sizes > 0).sum()))
    return rows.view(len(pieces), *table.shape[1:])


def carry_layers(source: Any, model: Any, pieces: Pieces, edit: Edit) -> None:
    """Take the lowest layers, the embeddings and the head. Further layers pass their input on."""
    pass_on_from_layer(model, depth_and_width(source.config)[0], edit)
    copy_weights(source, model, edit, lambda trained, _: carried_rows(trained, pieces))


@torch.no_grad()
def carry_vectors(source: Any, model: Any, pieces: Pieces, is_tuned: bool, edit: Edit) -> Tensor:
    """Put the source's token vectors, projected, in place of a fresh model's random ones.

    Return them too, with zeros for the tokens that it cannot write.
    """
    first, deviation = free_channels(model, is_tuned)
    is_known = torch.tensor([bool(own) for own in pieces])
    rows = carried_rows(source.get_input_embeddings().weight, pieces)[is_known]
    embeddings = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    for table in dict.fromkeys(module.weight for module in embeddings):
        vectors = _projected(rows, table.shape[1] - first)
        with edit(table) as matrix:
            channels = slice(first, first + vectors.shape[1])
            matrix[is_known, channels] = deviation * vectors
    return vectors.new_zeros(len(pieces), vectors.shape[1]).index_put_((is_known,), vectors)


def _projected(rows: Tensor, most: int) -> Tensor:
    """Keep the directions in which the tokens differ most. Each row gets a mean square of 1."""
    rows = functional.normalize(rows - rows.mean(0), dim=1)
    directions = torch.linalg.eigh((rows.T @ rows).double()).eigenvectors.flip(1)[:, :most]
    directions *= directions.sum(0).sign()  # The library may give either sign.
    projected = rows @ directions.float()
    return functional.normalize(projected, dim=1) * math.sqrt(projected.shape[1])
