"""How much a new run holds out for validation, so that what it measures there is true.

A document is held out if its draw, which is a hash of it, lies below the run's fraction. So moving
the fraction is all that it takes to hold out one document more, or to stop short of another.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._rows.subset import draws_of, lowest_draw, with_chance
from corpusmill._run.folder import Run, RunState, parent_of
from corpusmill._run.recipe import Recipe, Task
from corpusmill._store.documents import Documents

Hashes = NDArray[np.uint64]

_DOCUMENTS_PER_READ = 1 << 16
# A corpus of such a size can spare a document, and by chance may have none in the usual share.
_FEW_DOCUMENTS = range(20, 2000)
_MOST_FOR_ONE = 0.1
_STEP = 1e-6  # A fraction is a multiple of this, so that it can be read and typed.


class _Ancestor(NamedTuple):
    """A run whose training is in the weights that the new run starts from."""

    run: Run
    recipe: Recipe
    state: RunState


def with_true_validation(
    recipe: Recipe, corpora: list[Documents], is_given: bool, may_grow: bool, console: Console
) -> Recipe:
    """Hold out nothing that the start has learnt, and with `may_grow` a document if none is."""
    asked = _fraction_with_a_document(recipe, corpora) if may_grow else recipe.validation.fraction
    fraction = asked
    for ancestor in _ancestors(recipe):
        unseen = _fraction_unseen_by(ancestor, recipe, fraction, corpora)
        if unseen < fraction:
            console.say(
                f"{unseen:.2%} of the documents are held out, and not {fraction:.2%}, since "
                f"{ancestor.run} may have trained on more."
            )
            fraction = unseen
    noted = asked if is_given and fraction < asked else None
    return replace(
        recipe, validation=replace(recipe.validation, fraction=fraction, asked_fraction=noted)
    )


def _hashes(recipe: Recipe, corpora: list[Documents]) -> Iterator[tuple[Hashes, Hashes]]:
    """Yield the documents' digests and their draws under a recipe, a table at a time."""
    by_prompt = recipe.data.per_document.split_by == "prompt"
    for corpus in corpora:
        for table in corpus.tables(_DOCUMENTS_PER_READ):
            yield table.digests, draws_of(table, corpus, by_prompt)


def _fraction_below(draw: int) -> float:
    return round(draw / 2**64 // _STEP * _STEP, 6)


def _fraction_with_a_document(recipe: Recipe, corpora: list[Documents]) -> float:
    """Without one, nobody would see that a small corpus is being learnt by heart."""
    usual = recipe.validation.fraction
    if recipe.learns_answers or sum(map(len, corpora)) not in _FEW_DOCUMENTS:
        return usual
    lowest = lowest_draw(corpora, recipe.data.per_document.split_by == "prompt")
    needed = round(_fraction_below(lowest) + _STEP, 6)
    return needed if usual < needed <= _MOST_FOR_ONE else usual


def _ancestors(recipe: Recipe) -> Iterator[_Ancestor]:
    met = set()
    while (path := parent_of(recipe)) and path not in met:
        met.add(path)
        run = Run(path)
        state = run.read_state()
        if not state.recipe or not state.corpus:
            return
        recipe = state.recipe
        if not isinstance(recipe.objective, Task):
            yield _Ancestor(run, recipe, state)


def _fraction_unseen_by(
    ancestor: _Ancestor, recipe: Recipe, fraction: float, corpora: list[Documents]
) -> float:
    """Return the largest fraction, up to this one, that holds out nothing that it learnt."""
    old = ancestor.recipe
    splits_alike = old.data.per_document.split_by == recipe.data.per_document.split_by
    if splits_alike and fraction <= old.validation.fraction:
        return fraction
    held_out: dict[int, int] = {}  # It maps a digest to its draw.
    for digests, draws in _hashes(recipe, corpora):
        is_held_out = with_chance(draws, fraction)
        held_out.update(
            zip(digests[is_held_out].tolist(), draws[is_held_out].tolist(), strict=True)
        )
    wanted = np.fromiter(held_out, np.uint64)
    try:
        old_corpora = ancestor.run.open_versions(ancestor.state)
        learnt = [
            held_out[digest]
            for digests, draws in _hashes(old, old_corpora)
            for digest in digests[
                np.isin(digests, wanted) & ~with_chance(draws, old.validation.fraction)
            ].tolist()
        ]
    except CorpusmillError:  # Without its corpus, only what it would have held out is safe.
        return min(fraction, old.validation.fraction)
    if not learnt:
        return fraction
    return max(_fraction_below(min(learnt)), old.validation.fraction if splits_alike else 0)
