"""Batches for the steps of a run, read ahead while the model computes."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from corpusmill._corpus import Corpus
from corpusmill._rows.dataset import Row
from corpusmill._train.batches import rows_of
from corpusmill._train.families import Batch
from corpusmill._train.recipe import Recipe

_AHEAD = 4  # steps
_VALIDATION_TOKENS = 1 << 16


def stack(rows: Iterable[Row]) -> Batch:
    rows = list(rows)
    return {name: torch.from_numpy(np.stack([row[name] for row in rows])) for name in rows[0]}


class Feed:
    def __init__(self, corpora: list[Corpus], recipe: Recipe, own: range) -> None:
        """`own` are the rows of each step that this rank trains on."""
        self._size, self._own = recipe.batch_size, own
        self.rows = rows_of(corpora, recipe, "train")
        held_out = rows_of(corpora, recipe, "validation")
        count = min(len(held_out), 8 * self._size, max(16, _VALIDATION_TOKENS // recipe.seq_len))
        # The same rows and masks every time, so that the losses can be compared.
        self.validation = stack(held_out.shuffled(count)) if count else None

    def batch(self, step: int) -> Batch:
        start = (step - 1) * self._size + self._own.start
        return stack(self.rows.shuffled(len(self._own), start=start))

    def batches(self, done: int, steps: int) -> Generator[Batch, None, None]:
        """For the steps after `done`. No earlier row is needed to find them."""
        size = self._size
        order = self.rows.shuffled((steps - done) * size, start=done * size)
        coming: deque[Future[Batch]] = deque()
        reader = ThreadPoolExecutor(1)
        try:
            for at in range(0, len(order), size):
                own = range(at + self._own.start, at + self._own.stop)
                coming.append(reader.submit(stack, map(order.__getitem__, own)))
                if len(coming) > _AHEAD:
                    yield coming.popleft().result()
            while coming:
                yield coming.popleft().result()
        finally:
            reader.shutdown(cancel_futures=True)
