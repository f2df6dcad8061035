"""Which rows a run trains on. It needs no torch, so that the viewer can ask too."""

from typing import Any

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import seed_of
from corpusmill._corpus import Corpus
from corpusmill._read.fields import match
from corpusmill._rows.mixture import Mixture
from corpusmill._rows.rows import Rows
from corpusmill._rows.settings import Split
from corpusmill._train.recipe import Recipe


def options_of(recipe: Recipe, corpora: list[Corpus], number: int, split: Split) -> dict[str, Any]:
    assert recipe.reach
    options: dict[str, Any] = recipe.examples | {
        "seq_len": recipe.seq_len,
        "objective": recipe.objective,
        "packing": recipe.packing,
        "seed": seed_of("part", recipe.seed, number) >> 1 if number else recipe.seed,
        "split": split,
        "validation_fraction": recipe.validation_fraction,
        "mask_probability": recipe.mask_probability,
        "whole_word": recipe.whole_word_masking,
        "gap": recipe.reach.gap,
    }
    # In a mixture a field to cut need be in one corpus only.
    names = [list(corpus._documents.names.values()) for corpus in corpora]
    options["cut_field"] = [
        name
        for name in recipe.examples.get("cut_field", ())
        if match(names[number], name) or not any(match(own, name) for own in names)
    ]
    return options


def rows_of(corpora: list[Corpus], recipe: Recipe, split: Split) -> Mixture:
    parts = []
    for number, corpus in enumerate(corpora):
        parts.append(
            Rows(corpus._documents, options_of(recipe, corpora, number, split), recipe.needs_target)
        )
        if split == "train" and not len(parts[-1]):
            raise CorpusmillError(
                f"All of {corpus.path} is held out for validation. Give --validation-fraction 0."
            )
    return Mixture(parts, [part.weight for part in recipe.mixture if part.weight] or None)
