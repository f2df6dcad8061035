"""Batches for the steps of a run, read ahead while the model computes."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import seed_of
from corpusmill._corpus import Corpus
from corpusmill._rows.mixture import Mixture
from corpusmill._rows.rows import Row, Rows
from corpusmill._rows.settings import Split
from corpusmill._train.families import Batch
from corpusmill._train.recipe import Recipe

_AHEAD = 4  # steps
_VALIDATION_TOKENS = 1 << 16


def stack(rows: Iterable[Row]) -> Batch:
    rows = list(rows)
    return {name: torch.from_numpy(np.stack([row[name] for row in rows])) for name in rows[0]}


def rows_of(corpora: list[Corpus], recipe: Recipe, gap: int, split: Split) -> Mixture:
    options = recipe.examples | {
        "seq_len": recipe.seq_len,
        "objective": recipe.objective,
        "packing": recipe.packing,
        "split": split,
        "validation_fraction": recipe.validation_fraction,
        "mask_probability": recipe.mask_probability,
        "whole_word": recipe.whole_word_masking,
        "gap": gap,
    }
    parts = []
    for number, corpus in enumerate(corpora):
        seed = seed_of("part", recipe.seed, number) >> 1 if number else recipe.seed
        own = options | {"seed": seed}
        if len(corpora) > 1 and not corpus._documents.holds["marked"]:
            own["cut_field"] = None  # the fields are those of the others
        parts.append(Rows(corpus._documents, own, recipe.needs_target))
        if split == "train" and not len(parts[-1]):
            raise CorpusmillError(
                f"All of {corpus.path} is held out for validation. Give --validation-fraction 0."
            )
    return Mixture(parts, [part.weight for part in recipe.mixture if part.weight] or None)


class Feed:
    def __init__(self, corpora: list[Corpus], recipe: Recipe, gap: int) -> None:
        self._size = recipe.batch_size
        self.rows = rows_of(corpora, recipe, gap, "train")
        held_out = rows_of(corpora, recipe, gap, "validation")
        count = min(len(held_out), 8 * self._size, max(16, _VALIDATION_TOKENS // recipe.seq_len))
        # The same rows and masks every time, so that the losses can be compared.
        self.validation = stack(held_out.shuffled(count)) if count else None

    def batch(self, step: int) -> Batch:
        return stack(self.rows.shuffled(self._size, start=(step - 1) * self._size))

    def batches(self, done: int, steps: int) -> Generator[Batch, None, None]:
        """For the steps after `done`. No earlier row is needed to find them."""
        size = self._size
        order = self.rows.shuffled((steps - done) * size, start=done * size)
        coming: deque[Future[Batch]] = deque()
        reader = ThreadPoolExecutor(1)
        try:
            for at in range(0, len(order), size):
                coming.append(reader.submit(stack, map(order.__getitem__, range(at, at + size))))
                if len(coming) > _AHEAD:
                    yield coming.popleft().result()
            while coming:
                yield coming.popleft().result()
        finally:
            reader.shutdown(cancel_futures=True)
