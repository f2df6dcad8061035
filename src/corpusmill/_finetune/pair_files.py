"""What an embedder is trained on and measured by: the pairs of its files, read or made."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.redaction import redacted_url
from corpusmill._base.units import excerpt
from corpusmill._finetune import defaults, spec
from corpusmill._finetune.settings import FinetuneOptions
from corpusmill._prepare.settings import JobSettings
from corpusmill._read.tables import SAMPLE_RECORDS, read_table
from corpusmill._run.recipe import Embed, Recipe
from corpusmill._search.pairs import Pairs, check_for_training, may_hold_pairs, pairs_of
from corpusmill._search.pieces import pairs_of_pieces
from corpusmill._search.records import TooMuchTextError, first_table, is_corpus, open_records
from corpusmill._search.scoring import Retrieval
from corpusmill._shape.settings import ShapeSettings
from corpusmill._tasks.examples import Columns, LabelledFile, hold_out
from corpusmill._tasks.files import Cleaned, TaskFiles
from corpusmill._tasks.judging import HELD_OUT, Known
from corpusmill._train.call import Call

_CANDIDATES = 500  # Held-out queries choose among so many passages, if the file has them.


class PairFiles(NamedTuple):
    cleaned: Cleaned
    known: Known
    fraction: float  # This share was to be held out.
    held_out: Retrieval | None
    test: Retrieval | None


def read_pair_files(
    file: str, kept: Recipe | None, call: Call, options: FinetuneOptions
) -> PairFiles:
    """A run that goes on reads by the columns and the seed that it has `kept`."""
    settings, console = options.examples, call.console
    seed = kept.seed if kept else options.tuning.seed
    given = Columns(settings.text_key, settings.label_key or "")
    if kept and isinstance(task := kept.objective, Embed) and given == Columns((), ""):
        given, is_text = Columns(task.text_keys, ""), task.pairs_pieces
    else:
        is_text = _has_one_text(file, given, options)
    if is_text:
        data = _pieces_of(file, given.text_keys, seed, options, console)
    else:
        pairs = _read(file, given, options, console)
        check_for_training(pairs)
        pairs.announce(console, is_test=False)
        data = pairs.file
    is_named = bool(settings.text_key or settings.label_key)
    alike = Columns((), "", data.columns)
    validation, test = (
        _read(name, alike, options, console, is_named) if name else None
        for name in (settings.validation, settings.test)
    )
    for found in filter(None, (validation, test)):
        found.announce(console, is_test=True)

    files = TaskFiles(data, validation.file.examples if validation else [], test and test.file)
    cleaned = spec.cleaned_files(files, {}, call.run, call.state, kept)
    files = cleaned.files
    usual = defaults.validation_fraction(files, options.tuning, _CANDIDATES)
    fraction = kept.validation.fraction if kept else usual
    train, held_out = hold_out(files.data.examples, fraction, False, seed)
    known = Known(train, files.validation or held_out, is_held_out=not files.validation)
    spec.require_something_to_score(len(train), train, known.validation, files)
    return PairFiles(
        cleaned=cleaned,
        known=known,
        fraction=fraction,
        held_out=_among_others(known, validation.unasked if validation else []),
        test=Retrieval(test.file.name, test.file.examples, test.unasked) if test else None,
    )


def _read(
    name: str, given: Columns, options: FinetuneOptions, console: Console, is_named: bool = False
) -> Pairs:
    table = read_table(name, options.read, console, SAMPLE_RECORDS)
    return pairs_of(table, redacted_url(name), given, "--text-key, twice", is_named)


def _among_others(known: Known, others: list[str]) -> Retrieval | None:
    """The few held-out passages would be too easy a choice, so some that are trained on join."""
    if not known.validation:
        return None
    taught = list(dict.fromkeys(pair.labels[0] for pair in known.train))
    room = _CANDIDATES - len({*others, *(pair.labels[0] for pair in known.validation)})
    more = taught[:: math.ceil(len(taught) / room)] if room > 0 else []
    return Retrieval(HELD_OUT, known.validation, others + more)


def _has_one_text(file: str, given: Columns, options: FinetuneOptions) -> bool:
    if given.text_keys or given.label_key:
        return len(given.text_keys) == 1 and not given.label_key
    table = None if is_corpus(file) else first_table(file, options.read)
    return not table or not may_hold_pairs(table)


def _pieces_of(
    file: str, keys: Sequence[str], seed: int, options: FinetuneOptions, console: Console
) -> LabelledFile:
    shape, name = ShapeSettings(text_key=keys[0] if keys else None), redacted_url(file)
    try:  # A sample can do without a bad record, which is counted.
        records = open_records(file, shape, options.read, JobSettings(on_error="skip"), console)
    except TooMuchTextError as error:
        raise CorpusmillError(
            f"{error} Give a part of it, or a corpus of any size from `corpusmill prepare`."
        ) from None
    pairs = pairs_of_pieces(records, seed)
    if len({pair.labels for pair in pairs}) < 2:
        raise CorpusmillError(
            f"{name} has only one short text, or only copies of it, or single words. An embedder "
            "learns to tell passages apart, so give more text: some megabytes work well."
        )
    console.say(
        f"{name} is read as text without pairs, so a few words of a passage stand in for its "
        "query. If it has pairs, name their columns with --text-key, twice. The first pair: "
        f"{excerpt(pairs[0].texts[0])} and {excerpt(pairs[0].labels[0])}"
    )
    return LabelledFile(name, pairs, Columns(keys, ""))
