"""How well an embedder finds each query's passage among all of a file's, beside BM25."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from corpusmill._base.console import Console, SilentConsole
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.estimates import Estimate, Floats
from corpusmill._base.hashing import digest
from corpusmill._base.units import plural
from corpusmill._run.folder import RunState
from corpusmill._run.pretrained import RunModel, open_pretrained
from corpusmill._run.recipe import Embed, public_name
from corpusmill._search.bm25 import STEM, Bm25, Terms
from corpusmill._search.hybrid import Hybrid
from corpusmill._search.pairs import plain
from corpusmill._tasks.embedder import Embedder, PassageVectors, Vectors
from corpusmill._tasks.examples import Example
from corpusmill._tasks.judging import HELD_OUT, Known
from corpusmill._tasks.scorecard import Entry, Metric, Scorecard

METRICS = (
    Metric("mrr", "MRR", is_share=False),
    Metric("recall_at_1", "recall at 1"),
    Metric("recall_at_10", "recall at 10"),
)
_SCORES_AT_ONCE = 4_000_000
_PASSAGES_AT_ONCE = 256
_FEW_PASSAGES = 100


class Embedded(NamedTuple):
    queries: Vectors
    passages: PassageVectors

    def cosines(self, some: slice) -> Floats:
        """Give some of the queries a row each, with a column for each window."""
        return (self.queries[some] @ self.passages.vectors.T).astype(float)


class Retrieval:
    """Queries, and the passages among which each is to find one of its own. Copies count once."""

    def __init__(self, name: str, pairs: Sequence[Example], others: Sequence[str] = ()) -> None:
        self.name, self.pairs = name, pairs
        texts = [*(text for pair in pairs for text in pair.labels), *others]
        by_form = {plain(text): text for text in texts}
        numbers = {form: number for number, form in enumerate(by_form)}
        right = defaultdict(list)
        for pair in pairs:
            right[plain(pair.texts[0])].append(numbers[plain(pair.labels[0])])
        self.queries = list({plain(pair.texts[0]): pair.texts[0] for pair in pairs}.values())
        self.passages, self._right = list(by_form.values()), list(right.values())
        self.key = digest(self.queries, self.passages, self._right)
        if len(self.passages) < 2:
            raise CorpusmillError(
                f"{name} has only one passage, so any model finds it. Add other rows."
            )

    def measure(
        self, scores_of: Callable[[slice], Floats], scale: float = 0
    ) -> dict[str, Estimate]:
        """`scores_of` gives some queries a row each. With `scale`, the loss is measured too."""
        ranks, losses = [], []
        step = max(1, _SCORES_AT_ONCE // len(self.passages))
        for start in range(0, len(self.queries), step):
            some = slice(start, start + step)
            for scores, right in zip(scores_of(some), self._right[some], strict=True):
                own, wrong = scores[right].max(), np.delete(scores, right)
                ranks.append((1 + (wrong > own).sum(), 1 + (wrong >= own).sum()))
                if scale:
                    losses.append(np.log1p(np.exp(scale * (wrong - own).astype(float)).sum()))
        # A tie is decided by lot, so each rank from the best to the worst is as likely.
        best, worst = np.array(ranks).T
        sums = np.cumsum([0, *(1 / np.arange(1, worst.max() + 1))])
        values = {"loss": np.array(losses)} if scale else {}
        values["mrr"] = (sums[worst] - sums[best - 1]) / (worst + 1 - best)
        for k in (1, 10):
            values[f"recall_at_{k}"] = ((k + 1 - best) / (worst + 1 - best)).clip(0, 1)
        return {key: Estimate.mean(own) for key, own in values.items()}

    def embed(self, embedder: Embedder, console: Console) -> Embedded:
        parts, count = [], len(self.passages)
        with console.progress("Embedding", count) as update:
            for start in range(0, count, _PASSAGES_AT_ONCE):
                update(start, f"{start:,} of {count:,} passages")
                parts.append(embedder.passages(self.passages[start : start + _PASSAGES_AT_ONCE]))
        passages = PassageVectors(*map(np.concatenate, zip(*parts, strict=True)))
        return Embedded(embedder.queries(self.queries), passages)

    def by_cosine(self, found: Embedded, scale: float = 0) -> dict[str, Estimate]:
        return self.measure(lambda some: found.passages.by_passage(found.cosines(some)), scale)

    def by_hybrid(self, found: Embedded, is_trained: bool) -> dict[str, Estimate]:
        """Rank as `search` does."""
        passages, words = found.passages, Terms.of(self.queries)
        terms = Terms.of(passages.windows_of(self.passages))
        hybrid = Hybrid(words, Bm25(words).count(terms), terms.counts, passages.owners, is_trained)
        return self.measure(
            lambda some: passages.by_passage(hybrid.scores(found.cosines(some), some))
        )

    @cached_property
    def by_words(self) -> list[Entry]:
        kinds = {"BM25": None, f"BM25 on the first {STEM} letters of words": STEM}
        return [
            Entry(name, self.measure(Bm25.of(self.queries, self.passages, letters).scores))
            for name, letters in kinds.items()
        ]

    @property
    def floor(self) -> Entry:
        """What a random order gets on average, with one right passage."""
        ranks = np.arange(1, len(self.passages) + 1)
        values = (1 / ranks).mean(), (ranks <= 1).mean(), (ranks <= 10).mean()
        none = np.zeros(len(self.queries))
        scores = {m.key: Estimate(float(x), none) for m, x in zip(METRICS, values, strict=True)}
        return Entry("a guess", scores)


class SearchJudge:
    """Makes scorecards. A model that is also another's start is scored once."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._found: dict[tuple[str, bool, str], tuple[dict[str, Estimate], ...]] = {}

    def scorecard(
        self, name: str, embedder: Embedder, test: Retrieval, run: RunModel | None
    ) -> Scorecard:
        queries, passages = len(test.queries), len(test.passages)
        asked = "1 query" if queries == 1 else f"{queries:,} queries"
        alone, hybrid = self._scores(embedder, test)
        card = Scorecard(
            file=test.name,
            key=test.key,
            count=queries,
            amount=f"{asked} among {plural(passages, 'passage')}",
            metrics=METRICS,
            deciding=METRICS[0],
            model=Entry(name, alone),
            hybrid=Entry(f"{name} with BM25, as in `search`", hybrid),
            alternatives=list(test.by_words),
            floor=test.floor,
            caveats=list(_caveats(test, run)),
            details={"passages": passages},
        )
        if passages < _FEW_PASSAGES:
            card.notes.append("Among so few passages any method scores higher than among many.")
        add_start(card, run, embedder.model.device, lambda start: self._scores(start, test)[0])
        return card

    def _scores(self, embedder: Embedder, test: Retrieval) -> tuple[dict[str, Estimate], ...]:
        key = embedder.key, embedder.is_trained, test.key
        if key not in self._found:
            found = test.embed(embedder, self._console)
            self._found[key] = test.by_cosine(found), test.by_hybrid(found, embedder.is_trained)
        return self._found[key]


def load_start(state: RunState, device: torch.device) -> tuple[str, Embedder] | None:
    """Return the model that a run began as, with its title, unless it is gone or has changed."""
    if state.recipe and (name := state.recipe.start.init):
        with suppress(CorpusmillError):
            start = Embedder.load(open_pretrained(name), device, SilentConsole())
            if start.key == state.init_digest:
                return f"{public_name(name)}, before this training", start
    return None


def add_start(
    card: Scorecard,
    run: RunModel | None,
    device: torch.device,
    scores_of: Callable[[Embedder], dict[str, Estimate]],
) -> None:
    """Put the model that an embedder's run began as beside it."""
    if not run or not isinstance(run.recipe.objective, Embed):
        return
    if start := load_start(run.state, device):
        card.add_start(Entry(start[0], scores_of(start[1])))
    else:
        card.notes.append("The model that it began as has changed or is gone, and is not scored.")


def _caveats(test: Retrieval, run: RunModel | None) -> Iterator[str]:
    task = run.recipe.objective if run else None
    if not run or not isinstance(task, Embed) or not (known := Known.of(run.run)):
        yield "What the model was trained on is not known, so it may have seen these pairs."
        return
    if test.name == HELD_OUT and known.is_held_out and task.pairs_pieces:
        yield (
            "These queries are pieces of their passages, so the scores do not tell whether real "
            "queries are served better or worse. Give some of those with --test."
        )
        return
    used = [(known.train, "were also trained on")]
    if test.name == HELD_OUT:
        yield "These pairs also chose the model, so the scores are a little high."
    else:
        used.append((known.validation, "also chose the model"))
    for others, how in used:
        forms = {plain(pair.texts[0]) for pair in others}
        if seen := sum(plain(query) in forms for query in test.queries):
            yield f"{seen:,} of the queries {how}, so the scores are too high."
    forms = {plain(pair.labels[0]) for pair in known.train}
    if seen := len({plain(x.texts[0]) for x in test.pairs if plain(x.labels[0]) in forms}):
        yield f"{seen:,} of the queries ask for a passage that was trained on. New ones are harder."
