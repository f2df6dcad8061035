"""The options of `curate`."""

import os
import shlex
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import (
    Options,
    Part,
    Settings,
    about,
    as_words,
    flag,
    non_defaults,
)
from corpusmill._base.units import parse_count
from corpusmill._prepare.settings import JobSettings
from corpusmill._read.settings import ReadSettings

FILE_SETTINGS = ("rules_file", "like", "exclude")


class Amount(NamedTuple):
    """A share of a corpus's tokens, or else a number of tokens."""

    share: float = 0
    tokens: int = 0


def parse_amount(value: Any, option: str) -> Amount:
    text = str(value).strip()
    try:
        # Turkish writes the sign first.
        share = float(text.strip("%")) / 100 if "%" in text else float(text)
    except ValueError:
        share = 2 if "%" not in text else 0
    if 0 < share <= 1:
        return Amount(share=share)
    if "%" in text or not share > 1 or (tokens := parse_count(text, option)) <= 100:
        raise CorpusmillError(
            f"{option} cannot be {text}. Give a share such as 30%, or tokens such as 500M."
        )
    return Amount(tokens=tokens)


class CurateSettings(Settings, frozen=True, kw_only=True):
    """Curation. Without any of these, all are."""

    near_duplicates: Annotated[bool, about("Drop near-duplicates, found by MinHash.")] = False
    similarity: Annotated[
        float,
        about("The share of word 5-grams that near-duplicates have in common.", ge=0.5, le=1),
    ] = 0.7
    language: Annotated[tuple[str, ...], about("Keep documents in this language, such as tr.")] = ()
    language_share: Annotated[
        float, about("The share of a document that must be in a --language.", gt=0, le=1)
    ] = 0.5
    rules: Annotated[
        bool,
        about("Drop lists, repetition and noise, by quality rules after Gopher's and FineWeb's."),
    ] = False
    threshold: Annotated[
        tuple[str, ...],
        about("Set one rule, as in min-words=20 or max-hashes=off."),
    ] = ()
    rules_file: Annotated[
        str | None, about("Take the thresholds from a FineWeb-2 configuration.", is_local=True)
    ] = None
    like: Annotated[
        tuple[str, ...],
        about("Rank documents by this sample of good text.", is_path=True),
    ] = ()
    keep: Annotated[
        str | float | None,
        about("With --like, the tokens to keep, such as 30% or 2B."),
    ] = None
    exclude: Annotated[
        tuple[str, ...],
        about("Decontaminate: drop documents that overlap this test set.", is_path=True),
    ] = ()
    exclude_words: Annotated[int, about("An overlap is N equal words in a row.", ge=4, le=32)] = 8
    where: Annotated[
        tuple[str, ...],
        about("A condition on a --keep-field, as in year>=2020."),
    ] = ()

    def __post_init__(self) -> None:
        if self.keep is not None:
            parse_amount(self.keep, "--keep")

    @property
    def has_rules(self) -> bool:
        return bool(self.rules or self.threshold or self.rules_file)

    def check(self) -> None:
        """This is no part of parsing, since a call that resumes a run may leave some out."""
        given = non_defaults(self)
        for name, needed, example in (
            ("like", "keep", " 30%"),
            ("keep", "like", " FILE"),
            ("similarity", "near_duplicates", ""),
            ("language_share", "language", " tr"),
            ("exclude_words", "exclude", " FILE"),
        ):
            if name in given and needed not in given:
                raise CorpusmillError(
                    f"{flag(name)} needs {flag(needed)}. Add {flag(needed)}{example}."
                )

    def as_flags(self) -> str:
        """Write the choices as they are typed. A model card must not show the files' folders."""
        names = self.with_paths(lambda path: os.path.basename(path.partition("?")[0].rstrip("/\\")))
        return shlex.join(as_words(names))

    def with_paths(self, change: Callable[[str], str]) -> dict[str, Any]:
        """Return the values that are not defaults, with a function applied to each file's path."""
        values = non_defaults(self)
        for name in values.keys() & FILE_SETTINGS:
            value = values[name]
            values[name] = change(value) if isinstance(value, str) else tuple(map(change, value))
        return values


class SelectionSettings(Settings, frozen=True, kw_only=True):
    """The selection."""

    out: Annotated[
        str | None,
        about("The selection's folder. Without it, there is only a report.", is_path=True),
    ] = None


class CurateOptions(Options, frozen=True, kw_only=True):
    curate: CurateSettings
    selection: SelectionSettings
    job: Annotated[JobSettings, Part(only=("workers", "memory", "ray"))]
    read: ReadSettings  # This is for the files of --like and --exclude.
