"""`eval --test` for a model's vectors: finding a query's passage, or how alike two texts are."""

from collections.abc import Sequence

import numpy as np
import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import digest
from corpusmill._base.redaction import redacted_url
from corpusmill._base.units import plural
from corpusmill._evaluate.job_test import JobTest
from corpusmill._evaluate.settings import EvalOptions
from corpusmill._parallel.shards import count_parameters
from corpusmill._read.tables import SAMPLE_RECORDS, TWO_TEXTS, Role, read_table
from corpusmill._run.pretrained import Pretrained, run_behind
from corpusmill._run.recipe import Embed
from corpusmill._search.pairs import Pairs, judging_column, pairs_of, usual_columns
from corpusmill._search.scoring import Retrieval, SearchJudge, add_start
from corpusmill._tasks.embedder import Embedder
from corpusmill._tasks.examples import Columns
from corpusmill._tasks.rules import Regressing
from corpusmill._tasks.scorecard import Entry, Metric, Scorecard
from corpusmill._tasks.scores import score_numbers
from corpusmill._tasks.similarity import cosines

_AMOUNT = Role("how alike the texts are", "", [("score",), ("similarity",), ("puan",)])
_SPEARMAN = Metric("spearman", "Spearman", is_share=False)


def vector_test(
    source: Pretrained,
    embedders: Sequence[Pretrained],
    file: str,
    judge: SearchJudge,
    options: EvalOptions,
    console: Console,
) -> JobTest:
    """An encoder that is no embedder is scored beside one, or on a file of queries and passages."""
    table = read_table(file, options.read, console, SAMPLE_RECORDS)
    grades = judging_column(table)
    if not embedders and (grades or not usual_columns(table)):
        raise CorpusmillError(
            f"{source.described} fills in masks, and has no job that --test could score. "
            "Teach it one with `corpusmill finetune`, or score it with --text or --pairs."
        )
    given = Columns(list(filter(None, [options.shape.text_key])), options.eval.label_key or "")
    # A `label` may be one of several classes, which have no order.
    if table.find(TWO_TEXTS) and grades and (table.find(_AMOUNT) or given.label_key == grades):
        return _SimilarityTest(source, file, grades, options, console)
    runs = filter(None, map(run_behind, (source, *embedders)))
    tasks = (run.recipe.objective for run in runs)
    trained = next((task.text_keys for task in tasks if isinstance(task, Embed)), [])
    given = given._replace(usual=Columns(trained, ""))
    pairs = pairs_of(table, redacted_url(file), given, "--text-key and --label-key")
    return _SearchTest(source, pairs, judge, options, console)


class _VectorTest(JobTest):
    def __init__(self, source: Pretrained, options: EvalOptions, console: Console) -> None:
        self._source, self._console = source, console
        self._precision = options.compute.precision

    def _load(self, device: torch.device) -> Embedder:
        embedder = Embedder.load(self._source, device, self._console, self._precision)
        self.step, self.parameters = embedder.step, count_parameters(embedder.model)
        return embedder


class _SearchTest(_VectorTest):
    def __init__(
        self,
        source: Pretrained,
        pairs: Pairs,
        judge: SearchJudge,
        options: EvalOptions,
        console: Console,
    ) -> None:
        super().__init__(source, options, console)
        pairs.announce(console, is_test=True)
        examples = pairs.file.examples
        asked = examples[: options.eval.limit]
        self.is_limited = len(asked) < len(examples)
        # --limit leaves out queries. Fewer passages would make the others easier.
        others = [text for example in examples for text in example.labels] + pairs.unasked
        self._test, self._judge = Retrieval(pairs.file.name, asked, others), judge

    def score(self, device: torch.device) -> Scorecard:
        source = self._source
        return self._judge.scorecard(
            source.name, self._load(device), self._test, run_behind(source)
        )


class _SimilarityTest(_VectorTest):
    def __init__(
        self, source: Pretrained, file: str, column: str, options: EvalOptions, console: Console
    ) -> None:
        super().__init__(source, options, console)
        test = Regressing.read(file, Columns((), column), options.read, console)
        self._test = test = Regressing.parse(test, ())
        test.tell_of_incomplete(console)
        self._examples = test.examples[: options.eval.limit]
        self.is_limited = len(self._examples) < len(test.examples)

    def score(self, device: torch.device) -> Scorecard:
        from corpusmill._tasks.baselines import counted_cosines

        examples = self._examples

        def entry(name: str, guesses: np.ndarray) -> Entry:
            return Entry(name, score_numbers(examples, guesses.tolist()).estimates)

        card = Scorecard(
            file=self._test.name,
            key=digest(examples, "cosine"),
            count=len(examples),
            amount=plural(len(examples), "pair"),
            metrics=[_SPEARMAN],
            deciding=_SPEARMAN,
            model=entry(self._source.name, cosines(self._load(device), examples)),
            alternatives=[entry("counting words", counted_cosines(examples))],
            floor=entry("a guess", np.zeros(len(examples))),
            caveats=[],
            notes=[f"The cosine of the two texts is compared with {self._test.columns.label_key}."],
        )
        run = run_behind(self._source)
        add_start(card, run, device, lambda start: entry("", cosines(start, examples)).scores)
        return card
