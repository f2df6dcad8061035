"""Fill-in-the-middle (Bavarian et al., 2022): of a piece's three parts, the middle is last."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import draws
from corpusmill._rows.settings import ExampleSettings
from corpusmill._tokenize.tokenizer import Tokenizer, vocabulary

_USUAL = [
    tuple(pattern.format(part) for part in ("prefix", "suffix", "middle"))
    for pattern in ("<|fim_{}|>", "<fim_{}>", "<fim-{}>")
] + [("▁<PRE>", "▁<SUF>", "▁<MID>"), ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>")]
MARKERS = 3


class Fim(NamedTuple):
    rate: float
    spm_rate: float
    markers: tuple[int, ...]  # of the prefix, the suffix and the middle
    added: tuple[str, ...] = ()  # those that the tokenizer lacks, which take the next ids

    @classmethod
    def of(cls, tokenizer: Tokenizer, settings: ExampleSettings) -> "Fim":
        ids = vocabulary(msgspec.json.decode(tokenizer.json))
        if settings.fim_token and len(set(settings.fim_token)) != MARKERS:
            raise CorpusmillError(
                "--fim-token is needed three times: for the prefix, the suffix and the middle."
            )
        usual = next((names for names in _USUAL if ids.keys() >= set(names)), _USUAL[0])
        names = settings.fim_token or usual
        added = tuple(name for name in names if name not in ids)
        ids |= {name: id for id, name in enumerate(added, start=tokenizer.info.vocab_size)}
        return cls(settings.fim_rate, settings.fim_spm_rate, tuple(ids[n] for n in names), added)

    def rearrange(self, places: NDArray[np.int64], *key: object) -> NDArray[Any]:
        """A piece's places in their new order, with -1, -2 and -3 for the markers."""
        first, second, order = draws(3, "fim", *key).tolist()
        prefix, middle, suffix = np.split(
            places, sorted(d % (len(places) + 1) for d in (first, second))
        )
        if order < self.spm_rate * 2**64:
            return np.concatenate([[-1, -2], suffix, [-3], prefix, middle])
        return np.concatenate([[-1], prefix, [-2], suffix, [-3], middle])
