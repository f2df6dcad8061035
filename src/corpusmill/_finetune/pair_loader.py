"""The batches of an embedder. `_train/contrastive.py` shows one."""

import math
from collections import Counter, defaultdict
from collections.abc import Generator, Sequence

import numpy as np
import torch

from corpusmill._base.hashing import permutation
from corpusmill._model.families import Batch
from corpusmill._model.text_vectors import Window, collate
from corpusmill._rows.masking import IGNORED
from corpusmill._search.pairs import plain
from corpusmill._tasks.embedder import Splitter
from corpusmill._tasks.examples import Example


class PairLoader:
    """Gives each step its pairs. The seed and the step decide them, so there is no state."""

    def __init__(
        self, pairs: Sequence[Example], splitter: Splitter, batch_size: int, seed: int
    ) -> None:
        self.batch_size, self._seed, self._pad = batch_size, seed, splitter.info.pad
        self.steps_per_epoch = math.ceil(len(pairs) / batch_size)
        by_form = {plain(text): text for pair in pairs for text in pair.labels}
        numbers = {form: number for number, form in enumerate(by_form)}
        self._windows = splitter.passages(list(by_form.values()))
        self._queries = splitter.queries([pair.texts[0] for pair in pairs])
        # A passage is right for a query that any pair gives it, and for its own text.
        right: dict[str, set[int]] = defaultdict(set)
        self._right = [right[plain(pair.texts[0])] for pair in pairs]
        self._passages: list[list[tuple[int, int]]] = []  # Each is a passage and its window.
        for pair, query, own in zip(pairs, self._queries, self._right, strict=True):
            passages = [numbers[plain(text)] for text in pair.labels]
            own.update((passages[0], numbers.get(plain(pair.texts[0]), passages[0])))
            self._passages.append([(x, _likeliest(self._windows[x], query)) for x in passages])
        self.long_passages = sum(len(own) > 1 for own in self._windows)
        lengths = [len(self._windows[x][window].ids) for own in self._passages for x, window in own]
        self.lengths = lengths + [len(query.ids) for query in self._queries]

    def batches(self, after: int, last: int) -> Generator[Batch, None, None]:
        order: list[np.ndarray] = []
        for step in range(after, last):
            epoch, index = divmod(step, self.steps_per_epoch)
            if not order or index == 0:
                shuffled = permutation(len(self._queries), "pairs", self._seed, epoch)
                # A small last batch would have few negatives, so all are of one size.
                order = np.array_split(shuffled, self.steps_per_epoch)
            yield self.batch_of(order[index].tolist())

    def batch_of(self, pairs: Sequence[int]) -> Batch:
        """A window that several pairs have is computed once, and is one negative."""
        distinct = dict.fromkeys(place for pair in pairs for place in self._passages[pair])
        places = sorted(distinct, key=lambda place: -len(self._windows[place[0]][place[1]].ids))
        column_of = {place: column for column, place in enumerate(places)}
        columns_of = defaultdict(list)
        for (passage, _), column in column_of.items():
            columns_of[passage].append(column)
        labels = [column_of[self._passages[pair][0]] for pair in pairs]
        excused = [
            [x for passage in self._right[pair] for x in columns_of[passage] if x != label]
            for pair, label in zip(pairs, labels, strict=True)
        ]
        rows = [self._windows[x][window] for x, window in places] + [
            self._queries[x] for x in pairs
        ]
        width = max(1, *map(len, excused))
        excused = [[] for _ in places] + excused
        padded = [own + [len(places)] * (width - len(own)) for own in excused]
        batch = collate(rows, self._pad) | {
            "labels": torch.tensor([IGNORED] * len(places) + labels),
            "excused": torch.tensor(padded),
        }
        # The sort is stable, so the passages keep their order.
        order = batch["attention_mask"].sum(1).argsort(descending=True, stable=True)
        return {name: tensor[order] for name, tensor in batch.items()}


def _likeliest(windows: Sequence[Window], query: Window) -> int:
    """Pick the window with most of the query's tokens. One that few windows have counts more."""
    if len(windows) == 1:
        return 0
    asked = set(query.ids.tolist())
    shared = [asked.intersection(window.ids.tolist()) for window in windows]
    counts = Counter(token for own in shared for token in own)
    merits = [math.fsum(1 / counts[token] for token in own) for own in shared]
    return merits.index(max(merits))
