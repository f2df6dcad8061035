"""Making the corpus and the selection inside a run, from all of its input or from slices of it.

Each slice gives the corpus a version, which has the documents of the earlier slices and then its
own. A run that has saved nothing simply takes the newest. A run that has trained stays on its
version, and gets the new documents as an `Addition`: see `_rows/growing.py`.

All slices are curated together, and of two near-duplicates the one in the earlier slice stays. So
nothing that resembles a validation document is added.
"""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, DamagedError, NothingLeftError
from corpusmill._base.executor import Executor
from corpusmill._base.settings import changed
from corpusmill._corpus import open_documents
from corpusmill._curate.command import select
from corpusmill._curate.conditions import Function
from corpusmill._prepare.command import ensure_corpus
from corpusmill._prepare.request import CorpusSpec
from corpusmill._pretrain import sample_plan, scoring
from corpusmill._pretrain.settings import PretrainOptions, SourceOptions, choices_of
from corpusmill._read.settings import ReadSettings
from corpusmill._read.slices import Slice
from corpusmill._run.data import mixed_rows
from corpusmill._run.folder import Addition, Run, RunState, SamplePlan
from corpusmill._run.recipe import Recipe
from corpusmill._store.documents import Documents
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.manifest import Manifest
from corpusmill._train.shortage import TextShortageError

_BLIND_GROWTH = 8  # A sample of which next to nothing is left grows so many times.
_MOST_WASTE = 2  # A slice that was begun is given up if it is so many times too large.


class Curating(NamedTuple):
    source: PretrainOptions | SourceOptions
    functions: Sequence[Function]
    is_first_revision: bool


@dataclass
class RunText:
    run: Run
    spec: CorpusSpec
    curating: Curating | None
    executor: Executor
    console: Console

    def make_first(self, state: RunState) -> None:
        """Follow the plan of a run that has saved nothing, and go on while very little is kept."""
        plan = state.sample
        assert plan
        while True:
            try:
                versions = self._prepare(plan, self.spec)
                # A branch begins with the additions of its parent.
                whole = self._every_part(versions) if state.additions else self._kept(versions[-1])
                if plan.shares[-1] == 1 or whole.tokens > sample_plan.LEAST_TOKENS / 10:
                    return
            except NothingLeftError:
                if plan.shares[-1] == 1:
                    raise
            self._add_slice(plan, sample_plan.rounded_share(_BLIND_GROWTH * plan.shares[-1]))
            self.run.write_state(state)

    def grow(self, state: RunState, shortage: TextShortageError) -> None:
        """Add a slice. Its end is stored first, so that a killed call's chunks are of use."""
        plan = state.sample
        assert plan
        end = sample_plan.rounded_share(shortage.factor * plan.shares[-1])
        if plan.pending and plan.pending <= _MOST_WASTE * end:
            end = plan.pending
        plan.pending = end
        self.run.write_state(state)
        self._add_slice(plan, end)
        # The input has been checked for edits, and a remount must not cost a pass for each slice.
        trusting = replace(self.spec, job=changed(self.spec.job, trust_sizes=True))
        whole = self._kept(self._prepare(plan, trusting)[-1])
        # A run that was killed in its first save is still at 0, and yet keeps its version.
        if not (shortage.position or self.run.has_saved(state)):
            state.additions = []
        elif (added := whole.store_last_slice()) and _has_rows(added, shortage.recipe):
            added.pin(str(self.run.path))
            addition = Addition(added.fingerprint, whole.fingerprint, shortage.position)
            state.additions = [*state.additions, addition]
        self.run.write_state(state)

    def mend(self, state: RunState, has_selection: Callable[[], bool]) -> list[Manifest]:
        """Make again whatever is missing, and return the corpus's version for each slice."""
        versions = self._prepare(state.sample, self.spec)
        if not (self.curating and has_selection()):
            self._every_part(versions)
        return versions

    def _add_slice(self, plan: SamplePlan, end: float) -> None:
        self.console.say(
            f"The run needs more text, so its sample grows from {100 * plan.shares[-1]:.3g}% to "
            f"{100 * end:.3g}% of the input."
        )
        plan.shares, plan.pending = [*plan.shares, end], None

    def _prepare(self, plan: SamplePlan | None, spec: CorpusSpec) -> list[Manifest]:
        slices: Sequence[Slice | None] = [None]
        if plan and plan.shares != [1]:
            lows = [0.0, *plan.shares]
            slices = [Slice(plan.seed, *ends) for ends in zip(lows, plan.shares, strict=False)]
        versions: list[Manifest] = []
        for each in slices:
            own = replace(spec, slice=each, before=versions[-1] if versions else None)
            versions.append(ensure_corpus(own, self.executor, self.console).manifest)
        return versions

    def _every_part(self, versions: list[Manifest]) -> Documents:
        """Make every version that a run may have begun on or added. Return that of all slices."""
        for version in versions[:-1]:
            with suppress(NothingLeftError):
                self._kept(version).store_last_slice()
        whole = self._kept(versions[-1])
        if versions[1:]:
            whole.store_last_slice()
        return whole

    def _kept(self, version: Manifest) -> Documents:
        """Curate all of a version's slices together, so that copies are found across them."""
        corpus, out = Documents(CorpusFolder(self.run.corpus), version), self.run.selection
        if not len(corpus):
            raise NothingLeftError(f"{corpus.folder} has no document.")
        if not self.curating:
            return corpus
        source, functions, is_first_revision = self.curating
        with tempfile.TemporaryDirectory(prefix="corpusmill-") as scratch:
            report = select(
                corpus,
                choices_of(source),
                CorpusFolder(out),
                self.executor,
                self.console,
                # The other settings of reading describe the inputs, and not a sample or a test set.
                read=ReadSettings(encoding=source.read.encoding),
                job=self.spec.job,
                functions=functions,
                scored=scoring.read_test_sets(corpus, source, Path(scratch)),
                is_first_revision=is_first_revision,
            )
        self.console.say(str(report))
        return open_documents(CorpusFolder(out))


def _has_rows(added: Documents, recipe: Recipe) -> bool:
    """A few documents may all be held out, or be left out by the run's filters."""
    try:
        mixed_rows(recipe, [added], "train")
    except DamagedError:
        raise
    except CorpusmillError:
        return False
    return True
