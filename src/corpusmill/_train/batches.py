"""Which rows a run trains on. It needs no torch, so that the viewer can ask too."""

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import seed_of
from corpusmill._base.settings import changed
from corpusmill._corpus import Corpus, documents_of
from corpusmill._read.fields import match
from corpusmill._rows.dataset import RowDataset
from corpusmill._rows.mixture import RowMixture
from corpusmill._rows.settings import RowOptions, RowSettings, Split
from corpusmill._train.recipe import Recipe


def options_of(recipe: Recipe, corpora: list[Corpus], number: int, split: Split) -> RowOptions:
    assert recipe.reach
    rows = RowSettings(
        seq_len=recipe.seq_len,
        objective=recipe.objective,
        packing=recipe.packing,
        seed=seed_of("part", recipe.seed, number) >> 1 if number else recipe.seed,
        split=split,
        validation_fraction=recipe.validation_fraction,
        mask_probability=recipe.mask_probability,
        whole_word=recipe.whole_word_masking,
        gap=recipe.reach.gap,
    )
    # In a mixture a field to cut need be in one corpus only.
    names = [list(documents_of(corpus).names.values()) for corpus in corpora]
    cut_field = [
        name
        for name in recipe.examples.get("cut_field", ())
        if match(names[number], name) or not any(match(own, name) for own in names)
    ]
    return RowOptions(
        rows=rows, examples=changed(recipe.example_settings, cut_field=tuple(cut_field))
    )


def rows_of(corpora: list[Corpus], recipe: Recipe, split: Split) -> RowMixture:
    parts = []
    for number, corpus in enumerate(corpora):
        options = options_of(recipe, corpora, number, split)
        parts.append(
            RowDataset(documents_of(corpus), options.rows, options.examples, recipe.needs_target)
        )
        if split == "train" and not len(parts[-1]):
            raise CorpusmillError(
                f"All of {corpus.path} is held out for validation. Give --validation-fraction 0."
            )
    return RowMixture(parts, [part.weight for part in recipe.mixture if part.weight] or None)
