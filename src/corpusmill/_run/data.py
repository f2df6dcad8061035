"""A run's data: the rows that its corpora give, and each step's batch.

The rows of a step follow from the recipe and the step's number alone. So resuming needs no state of
a loader, and the viewer can show the batch of any step.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import seed_of
from corpusmill._base.settings import changed
from corpusmill._read.fields import match
from corpusmill._rows.dataset import Row, RowDataset
from corpusmill._rows.growing import GrowingRows
from corpusmill._rows.masking import IGNORED
from corpusmill._rows.mixture import RowMixture
from corpusmill._rows.settings import RowOptions, RowSettings, Split
from corpusmill._run.corpora import Corpora, location_of
from corpusmill._run.folder import Addition
from corpusmill._run.recipe import Recipe
from corpusmill._store.documents import Documents
from corpusmill._tokenize.tokenizer import Tokenizer

if TYPE_CHECKING:
    from corpusmill._model.families import Batch

_PREFETCHED_STEPS = 4
_VALIDATION_TOKENS = 1 << 16
_MIN_VALIDATION_ROWS = 16
_COUNTED_TOKENS = 1 << 19


def order_of(recipe: Recipe, index: int) -> tuple[int, int]:
    """Return the seed of one corpus's training order, and the position at which the run starts."""
    if index < len(recipe.data.orders):
        return recipe.data.orders[index]
    return seed_of("part", recipe.seed, index) >> 1 if index else recipe.seed, 0


def usual_validation_rows(batch_size: int, seq_len: int) -> int:
    return min(8 * batch_size, max(_MIN_VALIDATION_ROWS, _VALIDATION_TOKENS // seq_len))


def row_options(recipe: Recipe, corpora: list[Documents], index: int, split: Split) -> RowOptions:
    """Return the options that lay out one of a run's corpora."""
    seed = order_of(recipe, index)[0]
    if split == "validation" and recipe.validation.seed is not None:
        seed = recipe.validation.seed
    rows = RowSettings(
        seq_len=recipe.data.seq_len,
        objective=recipe.objective.rows_like,
        packing=recipe.data.packing,
        seed=seed,
        split=split,
        validation_fraction=recipe.validation.fraction,
        gap=recipe.data.attention.gap,
        **recipe.objective.row_settings(split == "validation"),
    )
    # A --cut-field may be missing from some corpora of a mixture. If all lack it, it is kept, so
    # that the layout refuses it.
    fields = [list(corpus.names.values()) for corpus in corpora]
    cut_field = tuple(
        name
        for name in recipe.data.per_document.cut_field
        if match(fields[index], name) or not any(match(names, name) for names in fields)
    )
    return RowOptions(
        rows=rows, per_document=changed(recipe.data.per_document, cut_field=cut_field)
    )


def mixed_rows(
    recipe: Recipe, corpora: list[Documents], split: Split, additions: Sequence[Addition] = ()
) -> RowMixture:
    """With `additions`, all but the first of `corpora` are their versions."""
    datasets = []
    for index, corpus in enumerate(corpora):
        options = row_options(recipe, corpora, index, split)
        rules = {"needs_target": True, "careful_cuts": recipe.data.careful_cuts}
        dataset = RowDataset(corpus, options.rows, options.per_document, **rules)
        if split == "train" and not len(dataset):
            raise CorpusmillError(
                f"All of {location_of(corpus)} is held out for validation. "
                "Give --validation-fraction 0."
            )
        datasets.append(dataset)
    if additions:
        return GrowingRows(datasets, [each.position for each in additions], order_of(recipe, 0)[1])
    weights = [entry.weight for entry in recipe.data.corpora if entry.weight]
    starts = [order_of(recipe, index)[1] for index in range(len(corpora))]
    return RowMixture(datasets, weights or None, starts if split == "train" else None)


def with_lone_spaces(row: Row, recipe: Recipe) -> Row:
    """On a sheet, a lone space before an answer is trained on with it."""
    for space in recipe.validation.sheet.spaces if recipe.validation.sheet else []:
        precedes_target = (np.roll(row["labels"], -1) != IGNORED) & (row["position_ids"] > 0)
        is_lone = precedes_target & (row["input_ids"] == space)
        row = row | {"labels": np.where(is_lone, space, row["labels"])}
    return row


class BatchLoader:
    """Reads one rank's rows of each step, ahead of the model."""

    def __init__(
        self,
        recipe: Recipe,
        corpora: list[Documents],
        local_rows: range,
        additions: Sequence[Addition] = (),
    ) -> None:
        """`local_rows` says which rows of every batch this rank trains on. See `mixed_rows`."""
        self._batch_size = recipe.data.batch_size
        self._seq_len = recipe.data.seq_len
        self._local_rows = local_rows
        self._recipe = recipe
        self.rows = mixed_rows(recipe, corpora, "train", additions)
        # What an addition holds out is not measured, so that the run's losses can be compared.
        self._held_out = mixed_rows(recipe, corpora[: len(corpora) - len(additions)], "validation")
        self._first_parts = self.rows.parts[: len(corpora) - len(additions)]
        usual = usual_validation_rows(self._batch_size, self._seq_len)
        self._validation_rows = recipe.validation.rows or usual
        # Every evaluation gets the same rows and masks, so that the losses can be compared.
        self.validation_batch = _first_rows(self._held_out, self._validation_rows)

    def validation_batches_by_corpus(self) -> list[Batch | None]:
        """Give each corpus of a mixture an equal share of as many rows again. One gets nothing."""
        parts = self._held_out.parts
        if len(parts) == 1:
            return []
        count = max(_MIN_VALIDATION_ROWS, self._validation_rows // len(parts))
        return [_first_rows(rows, count) for rows in parts]

    def count_targets(self, vocab_size: int) -> NDArray[np.int64]:
        """Count how often each token is a target, in the first rows of the training order."""
        count = min(len(self.rows), max(1, _COUNTED_TOKENS // self._seq_len))
        rows = self.rows.shuffled(count)
        labels = np.concatenate([row[key] for row in rows for key in row if key.endswith("labels")])
        return np.bincount(labels[labels >= 0], minlength=vocab_size)

    def count_tokens(self, vocab_size: int) -> NDArray[np.int64]:
        """Count the tokens of each corpus's first rows. A branch and a longer run find the same."""
        share = max(1, _COUNTED_TOKENS // self._seq_len // len(self._first_parts))
        rows = (row for part in self._first_parts for row in part.shuffled(min(len(part), share)))
        return np.bincount(_text_of(rows), minlength=vocab_size)

    def first_text(self, tokens: int) -> NDArray[np.int64]:
        """Return about so many tokens from the start of the training order."""
        return _text_of(self.rows.shuffled(min(len(self.rows), math.ceil(tokens / self._seq_len))))

    def rows_to_sample(self) -> Batch:
        """Return the same rows at every step. With none held out, they are the corpus's first."""
        rows = self.rows.parts[0]
        first = map(rows.__getitem__, range(min(len(rows), self._batch_size)))
        return self.validation_batch or _stack(first)

    def stack(self, rows: Iterable[Row]) -> Batch:
        return _stack(with_lone_spaces(row, self._recipe) for row in rows)

    def batch(self, step: int) -> Batch:
        start = (step - 1) * self._batch_size + self._local_rows.start
        return self.stack(self.rows.shuffled(len(self._local_rows), start=start))

    def batches(self, after: int, last: int) -> Generator[Batch, None, None]:
        """Yield the batches from step `after` + 1 to step `last`, without reading earlier rows."""
        size = self._batch_size
        order = self.rows.shuffled((last - after) * size, start=after * size)
        pending: deque[Future[Batch]] = deque()
        reader = ThreadPoolExecutor(1)
        try:
            for start in range(0, len(order), size):
                positions = range(start + self._local_rows.start, start + self._local_rows.stop)
                # `map` is lazy, so it is the reader's thread that reads the rows.
                pending.append(reader.submit(self.stack, map(order.__getitem__, positions)))
                if len(pending) > _PREFETCHED_STEPS:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            reader.shutdown(cancel_futures=True)


@dataclass
class RunData:
    """All that a language model is trained and measured on."""

    recipe: Recipe
    corpora: Corpora
    tokenizer: Tokenizer
    loader: BatchLoader

    def steps_of_passes(self, passes: int) -> list[int]:
        """Return, for each corpus, the step with which it has had so many passes."""
        rows = self.loader.rows
        return [
            math.ceil((passes * len(part) - start) / rate / self.recipe.data.batch_size)
            for part, rate, start in zip(rows.parts, rows.rates, rows.starts, strict=True)
        ]

    @property
    def useful_steps(self) -> int | None:
        """After these steps, every corpus has had as many passes as help."""
        data = self.recipe.data
        if data.useful_passes is None:
            return None
        # A branch may start with those passes behind it, and still gets one.
        one_pass = math.ceil(len(self.loader.rows) / data.batch_size)
        return max(one_pass, *self.steps_of_passes(data.useful_passes))


def _text_of(rows: Iterable[Row]) -> NDArray[np.int64]:
    """Join the rows' tokens, without padding and with none masked."""
    parts = []
    for row in rows:
        for side in (key.removesuffix("labels") for key in row if key.endswith("labels")):
            labels = row[f"{side}labels"]
            ids = np.where(labels == IGNORED, row[f"{side}input_ids"], labels)
            parts.append(ids[row[f"{side}attention_mask"] == 1])
    return np.concatenate(parts)


def _first_rows(rows: RowDataset | RowMixture, most: int) -> Batch | None:
    return _stack(rows.shuffled(min(len(rows), most))) if len(rows) else None


def _stack(rows: Iterable[Row]) -> Batch:
    import torch  # The viewer imports this module, and must work without torch.

    rows = list(rows)
    return {name: torch.from_numpy(np.stack([row[name] for row in rows])) for name in rows[0]}
