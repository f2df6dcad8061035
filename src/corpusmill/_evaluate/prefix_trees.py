"""Laying sequences out so that a causal model computes the start that they share only once.

The two sentences of a minimal pair mostly start alike, and so do many pairs. These three take 9
positions apart, and 5 as a tree. A last token takes none, since nothing is predicted from it.

    BOS The cat sleeps        node        0    1    2    3     4
    BOS The cats sleep        token       BOS  The  cat  cats  dog
    BOS The dog barks         position    0    1    2    2     2

The paths are 0 1 2, 0 1 3 and 0 1 4, and a node attends only to the nodes of its path.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass
class PrefixTree:
    """One row of a batch."""

    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    # This maps the index of each sequence in the row to the nodes of all its tokens but the last.
    paths: dict[int, list[int]] = field(default_factory=dict)

    def add(self, index: int, ids: Sequence[int], shared: list[int]) -> None:
        """Add a sequence whose first tokens are the `shared` nodes."""
        first_node = len(self.ids)
        self.ids += ids[len(shared) :]
        self.positions += range(len(shared), len(ids))
        self.paths[index] = [*shared, *range(first_node, len(self.ids))]

    def shared_nodes(self, ids: Sequence[int]) -> list[int]:
        """In sorted order, no sequence shares more with the next than the last one added does."""
        last_path = next(reversed(self.paths.values()), [])
        count = 0
        while count < min(len(last_path), len(ids)) and self.ids[last_path[count]] == ids[count]:
            count += 1
        return last_path[:count]

    def may_attend(self, length: int) -> NDArray[np.bool_]:
        """Return the attention mask of the row, once it is padded to this length."""
        mask = np.eye(length, dtype=bool)
        for path in self.paths.values():
            mask[np.ix_(path, path)] = np.tri(len(path), dtype=bool)
        return mask


def prefix_trees(
    sequences: Sequence[list[int]], max_nodes: int, max_sequences: int
) -> Iterator[PrefixTree]:
    """Put each sequence into one tree. One longer than `max_nodes` gets a tree to itself."""
    tree = PrefixTree()
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index]):
        ids = sequences[index][:-1]
        shared = tree.shared_nodes(ids)
        is_full = len(tree.ids) + len(ids) - len(shared) > max_nodes
        if tree.paths and (is_full or len(tree.paths) == max_sequences):
            yield tree
            tree, shared = PrefixTree(), []
        tree.add(index, ids, shared)
    if tree.paths:
        yield tree
