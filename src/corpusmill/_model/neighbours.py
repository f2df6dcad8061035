"""Token vectors from a sample of the text, for a model that has no trained ones.

Tokens that stand among the same neighbours get similar vectors, as under word2vec. Counting gives
that in a second or two (Levy and Goldberg, 2014), where gradients need millions of tokens.
"""

import torch
from torch import Tensor
from torch.nn import functional

_WEIGHTS_BY_OFFSET = {-1: 1.0, 1: 1.0, -2: 0.5, 2: 0.5}
_CONTEXTS = 512  # The commonest tokens are told apart as neighbours, and the rest count as one.
_MOST_TOKENS, _MOST_DIRECTIONS = 1 << 15, 256  # These bound the memory and the time.
_LEAST_COUNT = 2
_OVERSAMPLING = 16


def vectors_from_neighbours(text: Tensor, guide: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Return the ids that a text has often enough, and their vectors, of length 1.

    They are rotated to lie as near as they can to the rows of `guide`, which has one for each id.
    That also cancels the signs which a library happens to give singular vectors.
    """
    counts, by_count = text.bincount().sort(descending=True, stable=True)
    known = by_count[counts >= _LEAST_COUNT][:_MOST_TOKENS]
    if len(known) < _OVERSAMPLING:
        return known[:0], guide[:0]
    features = _associations(by_count.argsort()[text], len(known))
    features -= features.mean(0)
    rank = min(guide.shape[1], _MOST_DIRECTIONS, *features.shape)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        left, values, _ = torch.svd_lowrank(features, min(rank + _OVERSAMPLING, *features.shape))
    vectors = (left * values.sqrt())[:, :rank]
    u, _, vh = torch.linalg.svd(vectors.T @ guide[known], full_matrices=False)
    return known, functional.normalize(vectors @ (u @ vh), dim=1)


def _associations(ranks: Tensor, tokens: int) -> Tensor:
    """Give each token a row of length 1: its pointwise mutual information with each neighbour.

    `ranks` is the text, with 0 for its commonest token, 1 for the next, and so on.
    """
    contexts = min(_CONTEXTS, tokens)
    rows, columns = ranks.clamp(max=tokens) * contexts, ranks.clamp(max=contexts - 1)
    features = torch.empty(tokens, len(_WEIGHTS_BY_OFFSET), contexts)
    for index, (offset, weight) in enumerate(_WEIGHTS_BY_OFFSET.items()):
        pairs = (rows + columns.roll(offset)).bincount(minlength=(tokens + 1) * contexts)
        seen = pairs.view(-1, contexts)[:tokens].float()
        expected = seen.sum(1, keepdim=True) * (seen.sum(0) / seen.sum())
        features[:, index] = seen.log1p_().sub_(expected.log1p_()).mul_(weight)
    features = features.flatten(1)
    return functional.normalize(features, dim=1, out=features)
