"""`data_splits` and `context_splits`: which documents go to which folder, at which length."""

from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import msgspec

from corpusmill._base.hashing import seed_of
from corpusmill._modelzoo.config import Config
from corpusmill._modelzoo.inputs import is_inside
from corpusmill._rows.selection import Share


class Portion(NamedTuple):
    folder: str  # empty, or ending in /
    length: int
    shares: tuple[Share, ...]


class _Split(msgspec.Struct):
    split_fraction: float | str
    context_splits: dict[str, Any] | None = None


class _Contexts(msgspec.Struct):
    MSL_List: list[int | str]
    split_fractions: list[float | str]


def portions_of(config: Config) -> list[Portion]:
    setup, key = config.setup, "setup.data_splits"
    if not setup.data_splits:
        return _by_length(config, setup.context_splits, "setup.context_splits", "", ())
    splits = {
        name: config.section(_Split, v, f"{key}.{name}") for name, v in setup.data_splits.items()
    }
    fractions = _fractions(config, key, [split.split_fraction for split in splits.values()])
    if abs(float(sum(fractions)) - 1) > 1e-6:
        raise config.error(key, f"the fractions add up to {float(sum(fractions)):g}. Make that 1")
    portions = []
    for (name, split), share in zip(
        splits.items(), _shares(config, "data", fractions), strict=True
    ):
        if not is_inside(name):
            raise config.error(f"{key}.{name}", "the name becomes a folder. Choose a plain one")
        if split.context_splits and setup.context_splits:
            raise config.error(
                "setup.context_splits", "give it here or inside each split, not both"
            )
        contexts = split.context_splits or setup.context_splits
        portions += _by_length(
            config, contexts, f"{key}.{name}.context_splits", f"{name}/", (share,)
        )
    return portions


def _by_length(
    config: Config, given: Any, key: str, folder: str, shares: tuple[Share, ...]
) -> list[Portion]:
    if not given:
        return [Portion(folder, config.processing.max_seq_length, shares)]
    contexts = config.section(_Contexts, given, key)
    lengths = [_length(config, f"{key}.MSL_List", written) for written in contexts.MSL_List]
    if (
        not lengths
        or len(set(lengths)) != len(lengths)
        or len(lengths) != len(contexts.split_fractions)
    ):
        raise config.error(key, "give distinct lengths in MSL_List, and as many split_fractions")
    own = _shares(
        config, "context", _fractions(config, f"{key}.split_fractions", contexts.split_fractions)
    )
    rows = zip(contexts.MSL_List, lengths, own, strict=True)
    return [
        Portion(f"{folder}msl_{written}/", length, (*shares, share))
        for written, length, share in rows
    ]


def _length(config: Config, key: str, written: int | str) -> int:
    text = str(written).strip().upper()
    try:
        length = float(text.removesuffix("K")) * (1024 if text.endswith("K") else 1)
    except ValueError:
        length = 0
    if not 2 <= length <= 1 << 24 or length % 1:
        raise config.error(key, f"{written} is no length. Write it like 2048, 2K or 0.5K")
    return int(length)


def _fractions(config: Config, key: str, written: list[float | str]) -> list[Fraction]:
    try:
        fractions = [Fraction(str(value).replace(" ", "")) for value in written]
    except (ValueError, ZeroDivisionError):
        fractions = []
    if not any(fractions) or min(fractions) < 0:
        raise config.error(key, f'{written} are not fractions. Write them like 0.75 or "3/4"')
    return fractions


def _shares(config: Config, kind: str, fractions: list[Fraction]) -> list[Share]:
    seed = seed_of(kind, config.processing.split_seed)
    bounds = [0.0, *(float(total / sum(fractions)) for total in accumulate(fractions))]
    return [Share(low, high, seed) for low, high in pairwise(bounds)]
