"""The choices that compare documents with one another, held against their plainest form."""

from types import SimpleNamespace

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from corpusmill._base.console import SilentConsole
from corpusmill._curate.clusters import Clusters
from corpusmill._curate.copies import CopyFinder
from corpusmill._curate.filters import Measures, Objection
from corpusmill._curate.judge import Columns, judge
from corpusmill._curate.settings import CurateSettings


class Corpus(list):
    """The documents' lengths."""

    tokens = property(sum)
    manifest = SimpleNamespace(file_groups=[], slice_starts=[])


class DrawnColumns(Columns):
    """Scores tie often and have both signs, and about half of the documents are in clusters."""

    def __init__(self, count, seed):
        rng = np.random.default_rng(seed)
        lengths = rng.integers(1, 9, count, np.int32)
        attributes = SimpleNamespace(corpus=Corpus(lengths.tolist()), lengths=lengths)
        super().__init__(attributes, Measures(None, None, None, None, None), SilentConsole())
        self.scores = rng.choice(np.float32([-2, -0.5, -0.0, 0.0, 1e-30, 0.5, 3]), count)
        self.is_refused = rng.random(count) < 0.2
        self.cluster_of = rng.integers(-count // 6, count // 6 + 1, count, np.int32)

    def objections(self, filters):
        yield Objection("refused", slice(0, len(self.scores)), self.is_refused)

    def copy_finder(self, similarity):
        members = np.flatnonzero(self.cluster_of >= 0).astype(np.int32)
        members = members[np.argsort(self.cluster_of[members], kind="stable")]
        all_equal = np.zeros(len(members), np.uint8)
        clusters = Clusters(members, self.cluster_of[members], all_equal, 0, None)
        return CopyFinder(self.attributes, clusters, self.scores)


@given(count=st.integers(1, 60), seed=st.integers(0, 99), percent=st.integers(1, 100))
@example(count=600_000, seed=0, percent=40)  # Long arrays are worked on in slices.
def test_the_best_are_kept_and_of_each_cluster_one(count, seed, percent):
    columns = DrawnColumns(count, seed)
    scores, lengths = columns.scores.tolist(), columns.attributes.corpus
    wanted, tokens, kept, taken = percent / 100 * lengths.tokens, 0, [], set()
    clusters, is_refused = columns.cluster_of.tolist(), columns.is_refused.tolist()
    for number in sorted(range(count), key=lambda number: -scores[number]):
        if tokens < wanted and not is_refused[number] and clusters[number] not in taken:
            kept.append(number)
            tokens += lengths[number]
            taken |= {clusters[number]} if clusters[number] >= 0 else set()

    settings = CurateSettings(near_duplicates=True, like=("good.txt",), keep=f"{percent}%")
    is_kept, least_score = judge(columns, settings)
    assert np.flatnonzero(is_kept).tolist() == sorted(kept)
    assert least_score == (scores[kept[-1]] if tokens >= wanted else None)
