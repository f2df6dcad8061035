"""`data_splits` and `context_splits`: which documents go to which folder, and at which length.

A data split takes a fraction of the documents. A context split divides those again, among row
lengths. Both choose by a hash of the document, so no record is copied and no corpus is made twice.
"""

from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import msgspec

from corpusmill._base.hashing import seed_of
from corpusmill._integrations.modelzoo.config import MAX_SEQ_LENGTH, Config
from corpusmill._integrations.modelzoo.inputs import is_subfolder_name
from corpusmill._rows.subset import Share


class OutputSplit(NamedTuple):
    """One output folder of a subset, such as "train/msl_2K/"."""

    folder: str  # It is empty or ends in "/".
    seq_len: int
    shares: tuple[Share, ...]  # A document belongs to the split if it is in all of them.


class _DataSplit(msgspec.Struct):
    split_fraction: float | str
    context_splits: dict[str, Any] | None = None


class _ContextSplits(msgspec.Struct):
    MSL_List: list[int | str]
    split_fractions: list[float | str]


def splits_of(config: Config) -> list[OutputSplit]:
    """Return every split. A configuration that names none has one, with all the documents."""
    setup, key = config.setup, "setup.data_splits"
    whole = OutputSplit("", config.processing.max_seq_length, ())
    if not setup.data_splits:
        return _divide_by_context(config, whole, setup.context_splits, "setup.context_splits")
    data_splits = {
        name: config.parse(_DataSplit, values, f"{key}.{name}")
        for name, values in setup.data_splits.items()
    }
    fractions = _parse_fractions(config, key, [s.split_fraction for s in data_splits.values()])
    if abs(float(sum(fractions)) - 1) > 1e-6:
        raise config.error(key, f"the fractions add up to {float(sum(fractions)):g}. Make that 1")
    shares = _shares(fractions, seed_of("data", config.processing.split_seed))
    splits = []
    for (name, data_split), share in zip(data_splits.items(), shares, strict=True):
        if not is_subfolder_name(name):
            raise config.error(f"{key}.{name}", "the name becomes a folder. Choose a plain one")
        if data_split.context_splits and setup.context_splits:
            raise config.error(
                "setup.context_splits", "give it here or inside each split, not both"
            )
        parent = OutputSplit(f"{name}/", whole.seq_len, (share,))
        contexts = data_split.context_splits or setup.context_splits
        splits += _divide_by_context(config, parent, contexts, f"{key}.{name}.context_splits")
    return splits


def _divide_by_context(
    config: Config, parent: OutputSplit, given: Any, key: str
) -> list[OutputSplit]:
    if not given:
        return [parent]
    contexts = config.parse(_ContextSplits, given, key)
    lengths = [_parse_length(config, f"{key}.MSL_List", written) for written in contexts.MSL_List]
    has_repeats = len(set(lengths)) != len(lengths)
    if not lengths or has_repeats or len(lengths) != len(contexts.split_fractions):
        raise config.error(key, "give distinct lengths in MSL_List, and as many split_fractions")
    fractions = _parse_fractions(config, f"{key}.split_fractions", contexts.split_fractions)
    shares = _shares(fractions, seed_of("context", config.processing.split_seed))
    return [
        OutputSplit(f"{parent.folder}msl_{written}/", length, (*parent.shares, share))
        for written, length, share in zip(contexts.MSL_List, lengths, shares, strict=True)
    ]


def _parse_length(config: Config, key: str, written: int | str) -> int:
    text = str(written).strip().upper()
    try:
        length = float(text.removesuffix("K")) * (1024 if text.endswith("K") else 1)
    except ValueError:
        length = 0
    if not 2 <= length <= MAX_SEQ_LENGTH or length % 1:
        raise config.error(key, f"{written} is no length. Write it like 2048, 2K or 0.5K")
    return int(length)


def _parse_fractions(config: Config, key: str, written: list[float | str]) -> list[Fraction]:
    try:
        fractions = [Fraction(str(value).replace(" ", "")) for value in written]
    except (ValueError, ZeroDivisionError):
        fractions = []
    if not any(fractions) or min(fractions) < 0:
        raise config.error(key, f'{written} are not fractions. Write them like 0.75 or "3/4"')
    return fractions


def _shares(fractions: list[Fraction], seed: int) -> list[Share]:
    """Divide the interval from 0 to 1 in these proportions."""
    bounds = [0.0, *(float(total / sum(fractions)) for total in accumulate(fractions))]
    return [Share(low, high, seed) for low, high in pairwise(bounds)]
